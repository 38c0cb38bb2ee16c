package ingress

import (
	"context"
	"crypto/sha256"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"time"

	"github.com/berth/berth/components/vault"
)

// A shelf is all certificates of one tenant in one secret, so that they can be deleted without knowing their names.
// It maps what would be each one's own path to its key and chain in PEM.
type shelf map[string]string

func (a *authority) path(name string) string {
	return fmt.Sprintf("acme/v1/%x", sha256.Sum256([]byte(a.directory+"\x00"+name)))
}

// usable returns nil for a certificate that is missing, damaged or expired, so that a new one is ordered.
func usable(text []byte) *tls.Certificate {
	if pair, err := tls.X509KeyPair(text, text); err == nil && time.Now().Before(pair.Leaf.NotAfter) {
		return &pair
	}
	return nil
}

func (a *authority) read(ctx context.Context, path string) ([]byte, error) {
	text, err := a.vault.Get(ctx, path)
	if err != nil && !errors.Is(err, vault.ErrNotFound) {
		return nil, fmt.Errorf("read certificates from the vault: %w", err)
	}
	return text, nil
}

func (a *authority) shelf(ctx context.Context, path string) (shelf, error) {
	text, err := a.read(ctx, path)
	stored := shelf{}
	_ = json.Unmarshal(text, &stored) // what cannot be read is ordered again
	return stored, err
}

// load returns nil if the vault has no good certificate for a name.
func (a *authority) load(ctx context.Context, host string, tenant *tenancy) (*tls.Certificate, error) {
	if tenant == nil {
		text, err := a.read(ctx, a.path(host))
		return usable(text), err
	}
	stored, err := a.shelf(ctx, tenant.Certificates)
	return usable([]byte(stored[a.path(host)])), err
}

func (a *authority) store(ctx context.Context, host string, tenant *tenancy, text []byte) error {
	if tenant == nil {
		return a.vault.Put(ctx, a.path(host), text)
	}
	a.shelving.Lock()
	defer a.shelving.Unlock()
	stored, err := a.shelf(ctx, tenant.Certificates)
	if err != nil {
		return err
	}
	maps.DeleteFunc(stored, func(_, text string) bool { return usable([]byte(text)) == nil })
	stored[a.path(host)] = string(text)
	text, _ = json.Marshal(stored) // nothing in it can fail
	return a.vault.Put(ctx, tenant.Certificates, text)
}
