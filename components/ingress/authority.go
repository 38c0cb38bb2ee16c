package ingress

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"

	"golang.org/x/crypto/acme"

	"github.com/berth/berth/components/vault"
	"github.com/berth/berth/internal/bounded"
)

const (
	orderTimeout = 90 * time.Second
	accountName  = "acme_account+key"
)

// An authority issues certificates by ACME's TLS-ALPN-01 challenge. Package autocert does not fit names that come and go:
// it renews each for as long as the process lives.
type authority struct {
	directory string
	vault     vault.Vault
	log       *slog.Logger

	// registering guards client. It is a channel so that waiting for it can be given up.
	registering chan struct{}
	client      *acme.Client
	// storing makes the reading and writing of a tenant's certificates one step.
	storing sync.Mutex
	backoff backoff
}

func newAuthority(directory string, secrets vault.Vault, log *slog.Logger) *authority {
	a := &authority{directory: directory, vault: secrets, log: log, registering: make(chan struct{}, 1)}
	a.backoff = backoff{vault: secrets, path: a.path(backoffName), log: log}
	return a
}

func newKey() (key *ecdsa.PrivateKey, text []byte) {
	key, _ = ecdsa.GenerateKey(elliptic.P256(), rand.Reader) // the default source never fails
	der, _ := x509.MarshalECPrivateKey(key)                  // nor does a known curve
	return key, pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der})
}

// account returns a client whose key the authority knows.
func (a *authority) account(ctx context.Context) (*acme.Client, error) {
	select {
	case a.registering <- struct{}{}:
		defer func() { <-a.registering }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if a.client != nil {
		return a.client, nil
	}
	text, err := a.vault.Get(ctx, a.path(accountName))
	if errors.Is(err, vault.ErrNotFound) {
		_, text = newKey()
		err = a.vault.Create(ctx, a.path(accountName), text)
	}
	if err != nil {
		return nil, fmt.Errorf("get the ACME account's key from the vault: %w", err)
	}
	web := &http.Client{Transport: bounded.Transport{RoundTripper: http.DefaultTransport, Max: bounded.MaxAnswer}}
	client := &acme.Client{DirectoryURL: a.directory, UserAgent: "berth", HTTPClient: web}
	if block, _ := pem.Decode(text); block != nil {
		client.Key, err = x509.ParseECPrivateKey(block.Bytes)
	}
	if client.Key == nil || err != nil {
		return nil, fmt.Errorf("%s in the vault is not a valid key: remove it to make a new ACME account", a.path(accountName))
	}
	if _, err := client.Register(ctx, new(acme.Account), acme.AcceptTOS); err != nil && !errors.Is(err, acme.ErrAccountAlreadyExists) {
		return nil, fmt.Errorf("register with %s: %w", a.directory, err)
	}
	a.client = client
	return client, nil
}

// order returns a new key and its chain in PEM. show is given the certificate that answers the challenge.
func (a *authority) order(ctx context.Context, host string, show func(*tls.Certificate)) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, orderTimeout)
	defer cancel()
	client, err := a.account(ctx)
	if err != nil {
		return nil, err
	}
	order, err := client.AuthorizeOrder(ctx, acme.DomainIDs(host))
	if err != nil {
		return nil, fmt.Errorf("place the order: %w", err)
	}
	for _, url := range order.AuthzURLs {
		if err := prove(ctx, client, url, host, show); err != nil {
			return nil, fmt.Errorf("%w; the authority must reach this machine under that name on port 443", err)
		}
	}
	if order, err = client.WaitOrder(ctx, order.URI); err != nil {
		return nil, fmt.Errorf("wait for the order: %w", err)
	}
	// There is no common name, since that holds only 64 characters.
	key, text := newKey()
	request, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{DNSNames: []string{host}}, key)
	if err != nil {
		return nil, fmt.Errorf("write the request: %w", err)
	}
	chain, _, err := client.CreateCertFromOrder(ctx, order, request, true)
	if err != nil {
		return nil, fmt.Errorf("finish the order: %w", err)
	}
	for _, der := range chain {
		text = append(text, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})...)
	}
	return text, nil
}

func prove(ctx context.Context, client *acme.Client, url, host string, show func(*tls.Certificate)) error {
	authorization, err := client.GetAuthorization(ctx, url)
	if err != nil || authorization.Status == acme.StatusValid {
		return err
	}
	at := slices.IndexFunc(authorization.Challenges, func(c *acme.Challenge) bool { return c.Type == "tls-alpn-01" })
	if at < 0 {
		return errors.New("no TLS-ALPN-01 challenge is offered")
	}
	answer, err := client.TLSALPN01ChallengeCert(authorization.Challenges[at].Token, host)
	if err != nil {
		return err
	}
	show(&answer)
	defer show(nil)
	if _, err := client.Accept(ctx, authorization.Challenges[at]); err != nil {
		return err
	}
	_, err = client.WaitAuthorization(ctx, url)
	return err
}

// A certificateSet is all certificates of one tenant in one secret, so that they can be deleted without knowing their names.
// It maps what would be each one's own path to its key and chain in PEM.
type certificateSet map[string]string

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

func (a *authority) readSet(ctx context.Context, path string) (certificateSet, error) {
	text, err := a.read(ctx, path)
	stored := certificateSet{}
	_ = json.Unmarshal(text, &stored) // what cannot be read is ordered again
	return stored, err
}

// load returns nil if the vault has no good certificate for a name.
func (a *authority) load(ctx context.Context, host string, tenant *tenancy) (*tls.Certificate, error) {
	if tenant == nil {
		text, err := a.read(ctx, a.path(host))
		return usable(text), err
	}
	stored, err := a.readSet(ctx, tenant.Certificates)
	return usable([]byte(stored[a.path(host)])), err
}

func (a *authority) store(ctx context.Context, host string, tenant *tenancy, text []byte) error {
	if tenant == nil {
		return a.vault.Put(ctx, a.path(host), text)
	}
	a.storing.Lock()
	defer a.storing.Unlock()
	stored, err := a.readSet(ctx, tenant.Certificates)
	if err != nil {
		return err
	}
	maps.DeleteFunc(stored, func(_, text string) bool { return usable([]byte(text)) == nil })
	stored[a.path(host)] = string(text)
	text, _ = json.Marshal(stored) // nothing in it can fail
	return a.vault.Put(ctx, tenant.Certificates, text)
}
