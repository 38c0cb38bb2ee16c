package ingress

import (
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"time"

	"golang.org/x/crypto/acme"
	"golang.org/x/crypto/acme/autocert"

	"github.com/berth/berth/components/vault"
)

// rereadInterval is how long a certificate from files is served before they are read again.
const rereadInterval = time.Second

// files serves one name's certificate from the operator's files.
type files struct {
	cert, key string
	log       *slog.Logger

	mu      sync.Mutex
	current *tls.Certificate
	readAt  time.Time
	failing bool
}

func (f *files) certificate(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if time.Since(f.readAt) < rereadInterval {
		return f.current, nil
	}
	next, err := f.read(hello.ServerName)
	switch {
	case err == nil:
		f.current = next
	case f.current == nil:
		return nil, err
	case !f.failing:
		// A renewal replaces the two files one after the other.
		f.log.Warn("keeping the last good certificate", "err", err)
	}
	f.readAt, f.failing = time.Now(), err != nil
	return f.current, nil
}

func (f *files) read(host string) (*tls.Certificate, error) {
	cert, errCert := os.ReadFile(f.cert)
	key, errKey := os.ReadFile(f.key)
	if err := errors.Join(errCert, errKey); err != nil {
		return nil, err
	}
	mark := []byte("\uFEFF")
	pair, err := tls.X509KeyPair(bytes.TrimPrefix(cert, mark), bytes.TrimPrefix(key, mark))
	if err != nil {
		return nil, fmt.Errorf("read %s and %s as PEM: %w", f.cert, f.key, err)
	}
	if err := pair.Leaf.VerifyHostname(host); err != nil {
		return nil, fmt.Errorf("%s: %w", f.cert, err)
	}
	if end := pair.Leaf.NotAfter; time.Now().After(end) {
		return nil, fmt.Errorf("%s expired on %s: renew it", f.cert, end.Format(time.DateOnly))
	}
	return &pair, nil
}

// An authority gets and renews certificates by ACME's TLS-ALPN-01 challenge. It needs no list of names,
// because a front asks it only for those of its sites.
type authority struct{ manager *autocert.Manager }

func newAuthority(directory string, secrets vault.Vault) *authority {
	return &authority{&autocert.Manager{
		Prompt: autocert.AcceptTOS, Client: &acme.Client{DirectoryURL: directory, UserAgent: "berth"},
		Cache: vaultCache{secrets, directory},
	}}
}

func (a *authority) certificate(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
	certificate, err := a.manager.GetCertificate(hello)
	if err != nil {
		return nil, fmt.Errorf("%w; the authority must reach this machine under that name on port 443", err)
	}
	return certificate, nil
}

// vaultCache keeps one authority's account key and certificates.
type vaultCache struct {
	vault     vault.Vault
	directory string
}

func (c vaultCache) path(name string) string {
	return fmt.Sprintf("acme/v1/%x", sha256.Sum256([]byte(c.directory+"\x00"+name)))
}

func (c vaultCache) Get(ctx context.Context, name string) ([]byte, error) {
	data, err := c.vault.Get(ctx, c.path(name))
	if errors.Is(err, vault.ErrNotFound) {
		return nil, autocert.ErrCacheMiss
	}
	return data, err
}

func (c vaultCache) Put(ctx context.Context, name string, data []byte) error {
	return c.vault.Put(ctx, c.path(name), data)
}

func (c vaultCache) Delete(ctx context.Context, name string) error {
	return c.vault.Delete(ctx, c.path(name))
}
