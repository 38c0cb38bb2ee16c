// Package vault is where Berth keeps secrets: one small interface, and a built-in backend that seals them in PostgreSQL.
package vault

import (
	"context"
	"errors"
)

// The errors that callers tell apart. Any other means that the vault could not be asked, never that nothing is there.
var (
	ErrNotFound = errors.New("no such secret")
	ErrExists   = errors.New("the secret exists already")
	ErrSealed   = errors.New("the vault is sealed")
)

// Vault keeps byte strings under slash-separated paths. It is safe for concurrent use.
type Vault interface {
	// Get returns a secret, or ErrNotFound.
	Get(ctx context.Context, path string) ([]byte, error)
	// Create stores a secret durably, or returns ErrExists and changes nothing.
	Create(ctx context.Context, path string, secret []byte) error
	// Put stores a secret durably, in place of any that is there.
	Put(ctx context.Context, path string, secret []byte) error
	// Delete removes a secret for good. One that does not exist is no error.
	Delete(ctx context.Context, path string) error
	// Check returns nil if the vault can be used now.
	Check(ctx context.Context) error
}
