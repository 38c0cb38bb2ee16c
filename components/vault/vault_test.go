//go:build linux

package vault_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/postgres/pgtest"
	"github.com/berth/berth/components/vault"
)

func TestMain(m *testing.M) {
	postgres.RunHelper(os.Args)
	m.Run()
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// suite is what every backend must do.
func suite(t *testing.T, v vault.Vault) {
	ctx, secret := t.Context(), []byte("any bytes: \x00\xff\n")
	holds := func(path string, want []byte, wantErr error) {
		t.Helper()
		if got, err := v.Get(ctx, path); !bytes.Equal(got, want) || !errors.Is(err, wantErr) {
			t.Errorf("%s holds %q, %v; want %q, %v", path, got, err, want, wantErr)
		}
	}
	must(t, v.Check(ctx))
	holds("a/b", nil, vault.ErrNotFound)
	must(t, errors.Join(v.Create(ctx, "a/b", secret), v.Create(ctx, "a/b/c", []byte("below"))))
	if err := v.Create(ctx, "a/b", []byte("other")); !errors.Is(err, vault.ErrExists) {
		t.Errorf("a second create gives %v", err)
	}
	holds("a/b", secret, nil)
	holds("a", nil, vault.ErrNotFound)

	must(t, errors.Join(v.Delete(ctx, "a/b"), v.Delete(ctx, "a/b")))
	holds("a/b", nil, vault.ErrNotFound)
	holds("a/b/c", []byte("below"), nil)
	must(t, v.Create(ctx, "a/b", []byte("again")))
	must(t, errors.Join(v.Put(ctx, "put", []byte("first")), v.Put(ctx, "put", []byte("second"))))
	if got, err := v.Get(ctx, "put"); string(got) != "second" {
		t.Errorf("a secret that was put twice is %q, %v", got, err)
	}
	holds("a/b", []byte("again"), nil)

	var racers sync.WaitGroup
	var winners atomic.Int32
	for i := range 8 {
		racers.Go(func() {
			if v.Create(ctx, "race", []byte{byte(i)}) == nil {
				winners.Add(1)
			}
		})
	}
	if racers.Wait(); winners.Load() != 1 {
		t.Errorf("%d racing creates won, want 1", winners.Load())
	}
}

func TestBuiltin(t *testing.T) {
	t.Parallel()
	db := pgtest.Open(t, pgtest.Start(t, pgtest.Options(t)), "vault")
	keyFile := filepath.Join(t.TempDir(), "key")
	v, err := vault.OpenBuiltin(t.Context(), db, keyFile)
	must(t, err)
	suite(t, v)

	var plain int
	if must(t, db.QueryRow(t.Context(), `SELECT count(*) FROM secrets WHERE position('again' IN sealed) > 0`).Scan(&plain)); plain != 0 {
		t.Error("a secret is stored as it is")
	}
	_, err = db.Exec(t.Context(), `UPDATE secrets SET path = 'moved' WHERE path = 'race'`)
	must(t, err)
	if _, err := v.Get(t.Context(), "moved"); err == nil || errors.Is(err, vault.ErrNotFound) {
		t.Errorf("a secret under another path gives %v", err)
	}

	key, err := os.ReadFile(keyFile)
	must(t, errors.Join(err, os.Remove(keyFile)))
	if _, err := vault.OpenBuiltin(t.Context(), db, keyFile); !strings.Contains(fmt.Sprint(err), "is missing") {
		t.Errorf("without its key the vault gives %v", err)
	}
	for content, want := range map[string]string{
		strings.Repeat("ab", 32): "the key that this vault was made with", "short": "hexadecimal", strings.ToUpper(strings.TrimSpace(string(key))) + "\r\n": "<nil>",
	} {
		must(t, os.WriteFile(keyFile, []byte(content), 0o600))
		if _, err := vault.OpenBuiltin(t.Context(), db, keyFile); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
