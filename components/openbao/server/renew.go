//go:build linux

package server

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	bao "github.com/openbao/openbao/api/v2"
)

const (
	// scratchTable has the data while a copy is encrypted anew, so that a crash leaves the table kv as it was.
	scratchTable = "kv_next"
	renewTimeout = 30 * time.Minute
)

// MarkCopied returns a vault's keys for a copy of its database. That copy gets keys of its own before it first serves.
func MarkCopied(secret []byte) ([]byte, error) {
	k, err := parseKeys(secret)
	if err != nil {
		return nil, fmt.Errorf("read the keys of the cluster's vault: %w", err)
	}
	k.Copied = k.complete()
	return json.Marshal(k)
}

// renew moves a copy's secrets into a newly initialised vault. A change of keys alone would leave them encrypted as they were.
func (s *Server) renew(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, renewTimeout)
	defer cancel()
	defer s.stop()
	root, err := s.startOnScratch(ctx, `INSERT INTO kv_next SELECT * FROM kv`)
	if err != nil {
		return err
	}
	// After a crash between the last two steps, the data is the new vault's already.
	if next := s.keys.Next; next != nil && s.unseal(ctx, root, next.UnsealKey) == nil {
		return s.takeKeys(ctx, *next)
	}
	if err := s.unseal(ctx, root, s.keys.UnsealKey); err != nil {
		return err
	}
	if err := s.awaitMount(ctx, root); err != nil {
		return err
	}
	contents, err := readContents(ctx, root)
	if err != nil {
		return fmt.Errorf("read the copied secrets: %w", explain(err))
	}
	if root, err = s.startOnScratch(ctx, ""); err != nil {
		return err
	}
	fresh, err := s.initialise(ctx, root)
	if err != nil {
		return err
	}
	if err := contents.write(ctx, root); err != nil {
		return fmt.Errorf("write the copied secrets: %w", explain(err))
	}
	s.stop()
	s.keys.Next = &fresh
	if err := s.store(ctx, s.options.Keys.Put, s.keys); err != nil {
		return err
	}
	if _, err := s.pool.Load().Exec(ctx, `DELETE FROM kv; INSERT INTO kv SELECT * FROM kv_next; DROP TABLE kv_next`); err != nil {
		return fmt.Errorf("replace the vault's data: %w", err)
	}
	return s.takeKeys(ctx, fresh)
}

// startOnScratch starts the process on a new table, which the statement fill fills. It returns a client with the present root token.
func (s *Server) startOnScratch(ctx context.Context, fill string) (*bao.Client, error) {
	s.stop()
	err := s.pool.Load().Evict(ctx)
	if err == nil {
		_, err = s.pool.Load().Exec(ctx, `DROP TABLE IF EXISTS kv_next; CREATE TABLE kv_next (LIKE kv INCLUDING ALL); `+fill)
	}
	if err != nil {
		return nil, fmt.Errorf("make room to encrypt the vault anew: %w", err)
	}
	if err := s.start(ctx, scratchTable); err != nil {
		return nil, err
	}
	root, _, err := s.reach(ctx)
	return root, err
}
