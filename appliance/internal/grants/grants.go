// Package grants keeps accounts' OAuth grants in the vault.
package grants

import (
	"context"
	"encoding/json"
	"fmt"
	"sync"

	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/vault"
)

const version = 1

type stored struct {
	Version int `json:"version"`
	atproto.Grant
}

// Store is the grants of one appliance. It is safe for concurrent use.
type Store struct {
	Vault vault.Vault

	writing sync.Mutex
}

// Get returns the grant at a path.
func (s *Store) Get(ctx context.Context, path string) (atproto.Grant, error) {
	var found stored
	text, err := s.Vault.Get(ctx, path)
	if err != nil {
		return found.Grant, fmt.Errorf("read the account's grant: %w", err)
	}
	if json.Unmarshal(text, &found) != nil || found.Version > version {
		return found.Grant, fmt.Errorf("%s in the vault is damaged or has a newer format: run the Berth that wrote it", path)
	}
	return found.Grant, nil
}

// Put stores the grant of a new sign-in, in place of any other.
func (s *Store) Put(ctx context.Context, path string, grant atproto.Grant) error {
	s.writing.Lock()
	defer s.writing.Unlock()
	return s.put(ctx, path, grant)
}

// Update stores a new state of a grant, unless a later sign-in has replaced that.
func (s *Store) Update(ctx context.Context, path string, grant atproto.Grant) error {
	s.writing.Lock()
	defer s.writing.Unlock()
	if current, err := s.Get(ctx, path); err != nil || current.Session.SessionID != grant.Session.SessionID {
		return err
	}
	return s.put(ctx, path, grant)
}

func (s *Store) put(ctx context.Context, path string, grant atproto.Grant) error {
	text, _ := json.Marshal(stored{version, grant}) // nothing in it can fail
	if err := s.Vault.Put(ctx, path, text); err != nil {
		return fmt.Errorf("store the account's grant: %w", err)
	}
	return nil
}
