//go:build linux

package vault

import (
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/internal/bounded"
	"github.com/berth/berth/internal/durable"
)

const keySize = 32

// builtin seals each secret with AES-256-GCM, bound to its path. That protects a dump of the database, not a stolen disk.
type builtin struct {
	db   *postgres.Pool
	aead cipher.AEAD
}

// OpenBuiltin returns the vault that lives in db. Its key is in keyFile, which is made only while the vault is empty.
func OpenBuiltin(ctx context.Context, db *postgres.Pool, keyFile string) (Vault, error) {
	if err := db.Migrate(ctx, "vault", `CREATE TABLE secrets (path text PRIMARY KEY, sealed bytea NOT NULL)`); err != nil {
		return nil, err
	}
	var sample *string
	if err := db.QueryRow(ctx, `SELECT min(path) FROM secrets`).Scan(&sample); err != nil {
		return nil, fmt.Errorf("read the vault: %w", err)
	}
	key, err := readKey(keyFile)
	if errors.Is(err, fs.ErrNotExist) {
		if sample != nil {
			return nil, fmt.Errorf("the vault holds secrets but its key %s is missing: put that file back, or name it in vault.keyFile", keyFile)
		}
		key, err = makeKey(keyFile)
	}
	if err != nil {
		return nil, fmt.Errorf("load the vault's key: %w", err)
	}
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	v := &builtin{db: db}
	if v.aead, err = cipher.NewGCMWithRandomNonce(block); err != nil {
		return nil, err
	}
	if sample != nil {
		if _, err := v.Get(ctx, *sample); err != nil {
			return nil, fmt.Errorf("%w: is %s the key that this vault was made with?", err, keyFile)
		}
	}
	return v, nil
}

func readKey(path string) ([]byte, error) {
	text, err := bounded.File(path)
	if err != nil {
		return nil, err
	}
	key, err := hex.DecodeString(strings.TrimSpace(string(text)))
	if err != nil || len(key) != keySize {
		return nil, fmt.Errorf("%s does not hold %d hexadecimal digits", path, 2*keySize)
	}
	return key, nil
}

func makeKey(path string) ([]byte, error) {
	key := make([]byte, keySize)
	rand.Read(key)
	return key, durable.WriteFile(path, []byte(hex.EncodeToString(key)+"\n"))
}

func (v *builtin) Get(ctx context.Context, path string) ([]byte, error) {
	var sealed []byte
	err := v.db.QueryRow(ctx, `SELECT sealed FROM secrets WHERE path = $1`, path).Scan(&sealed)
	if errors.Is(err, pgx.ErrNoRows) {
		return nil, ErrNotFound
	} else if err != nil {
		return nil, fmt.Errorf("read secret %s: %w", path, err)
	}
	secret, err := v.aead.Open(nil, nil, sealed, []byte(path))
	if err != nil {
		return nil, fmt.Errorf("unseal secret %s: %w", path, err)
	}
	return secret, nil
}

func (v *builtin) Create(ctx context.Context, path string, secret []byte) error {
	result, err := v.db.Exec(ctx, `INSERT INTO secrets VALUES ($1, $2) ON CONFLICT DO NOTHING`, path, v.aead.Seal(nil, nil, secret, []byte(path)))
	if err != nil {
		return fmt.Errorf("write secret %s: %w", path, err)
	}
	if result.RowsAffected() == 0 {
		return ErrExists
	}
	return nil
}

func (v *builtin) Put(ctx context.Context, path string, secret []byte) error {
	_, err := v.db.Exec(ctx, `INSERT INTO secrets VALUES ($1, $2) ON CONFLICT (path) DO UPDATE SET sealed = $2`, path, v.aead.Seal(nil, nil, secret, []byte(path)))
	if err != nil {
		return fmt.Errorf("write secret %s: %w", path, err)
	}
	return nil
}

func (v *builtin) Delete(ctx context.Context, path string) error {
	if _, err := v.db.Exec(ctx, `DELETE FROM secrets WHERE path = $1`, path); err != nil {
		return fmt.Errorf("delete secret %s: %w", path, err)
	}
	return nil
}

func (v *builtin) Check(ctx context.Context) error {
	if err := v.db.Ping(ctx); err != nil {
		return fmt.Errorf("reach the vault's database: %w", err)
	}
	return nil
}
