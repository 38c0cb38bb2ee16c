package ingress

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/url"
	"regexp"
	"strings"
	"sync"

	"github.com/berth/berth/components/vault"
)

// Public describes an origin that leads to this machine.
type Public struct {
	URL string
	// Listen is the address behind URL. Empty means URL's port on every address.
	Listen string
	// CertFile and KeyFile hold the certificate, or else it comes from ACMEDirectory.
	CertFile, KeyFile string
	ACMEDirectory     string
}

// Check returns an error if the description cannot work, whatever the machine.
func (p Public) Check() error {
	_, _, err := p.hostPort()
	switch {
	case err != nil:
		return err
	case (p.CertFile == "") != (p.KeyFile == ""):
		return errors.New("certFile and keyFile go together: give both")
	case (p.CertFile == "") == (p.ACMEDirectory == ""):
		return errors.New("give either certFile and keyFile, or an acmeDirectory whose terms you accept, such as https://acme-v02.api.letsencrypt.org/directory")
	case p.ACMEDirectory != "" && !strings.HasPrefix(p.ACMEDirectory, "https://"):
		return fmt.Errorf("acmeDirectory %.80q does not start with https://", p.ACMEDirectory)
	}
	return nil
}

func (p Public) hostPort() (host, port string, err error) {
	u, err := url.Parse(strings.ToLower(p.URL))
	if err == nil && u.Scheme == "https" && strings.TrimSuffix(u.String(), "/") == "https://"+u.Host {
		if named, _ := regexp.MatchString(`^([a-z0-9-]{1,63}\.)+[a-z][a-z0-9-]*$`, u.Hostname()); named {
			return u.Hostname(), cmp.Or(u.Port(), "443"), nil
		}
	}
	return "", "", errors.New("url is not an https origin with a DNS name and no path: write it like https://market.example.org")
}

// Fronts are a machine's public listeners. Each is open while it has a site.
type Fronts struct {
	vault vault.Vault
	log   *slog.Logger

	mu          sync.Mutex
	open        map[string]*sharedFront
	authorities map[string]*authority
}

type sharedFront struct {
	*Front
	users int
}

// NewFronts returns fronts that keep what they get by ACME in a vault.
func NewFronts(secrets vault.Vault, log *slog.Logger) *Fronts {
	return &Fronts{vault: secrets, log: log, open: map[string]*sharedFront{}, authorities: map[string]*authority{}}
}

// Open returns the site of an origin once it has a good certificate.
func (f *Fronts) Open(ctx context.Context, p Public) (*Site, error) { return f.openBelow(ctx, p, "") }

// openBelow opens the name that is prefix and then p's.
func (f *Fronts) openBelow(ctx context.Context, p Public, prefix string) (*Site, error) {
	if err := p.Check(); err != nil {
		return nil, err
	}
	host, port, _ := p.hostPort()
	host = prefix + host
	site, err := f.add(p, host, port)
	if err != nil {
		return nil, err
	}
	// Asking now shows a failure to the operator, and not to the first peer.
	got := make(chan error, 1)
	go func() {
		_, err := site.certificate(&tls.ClientHelloInfo{ServerName: host, CipherSuites: []uint16{tls.TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256}})
		got <- err
	}()
	select {
	case err = <-got:
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	if err != nil {
		site.Close()
		return nil, fmt.Errorf("get a certificate for %s: %w", host, err)
	}
	return site, nil
}

func (f *Fronts) add(p Public, host, port string) (*Site, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	address := cmp.Or(p.Listen, ":"+port)
	front := f.open[address]
	if front == nil {
		listener, err := net.Listen("tcp", address)
		if err != nil {
			return nil, fmt.Errorf("open the port of %s: %w; stop the program that has it, or set listen", host, err)
		}
		front = &sharedFront{Front: NewFront(listener, f.log)}
		f.open[address] = front
	}
	certificate := (&files{cert: p.CertFile, key: p.KeyFile, log: f.log}).certificate
	if p.ACMEDirectory != "" {
		if f.authorities[p.ACMEDirectory] == nil {
			f.authorities[p.ACMEDirectory] = newAuthority(p.ACMEDirectory, f.vault)
		}
		certificate = f.authorities[p.ACMEDirectory].certificate
	}
	site, err := front.Add(host, port, certificate)
	if err != nil {
		return nil, err
	}
	front.users++
	remove := site.release
	site.release = sync.OnceFunc(func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		remove()
		if front.users--; front.users == 0 {
			delete(f.open, address)
			front.Close()
		}
	})
	return site, nil
}
