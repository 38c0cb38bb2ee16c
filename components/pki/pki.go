// Package pki mints certificate authorities and their leaves. Every key is ECDSA P-256, which is quick to make.
package pki

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"slices"
	"time"
)

// backdate lets a peer whose clock is behind accept a new leaf.
const backdate = time.Hour

// Forever is the expiry of a certificate that has none (RFC 5280, section 4.1.2.5).
func Forever() time.Time { return time.Date(9999, 12, 31, 23, 59, 59, 0, time.UTC) }

// Pair is a certificate with its private key.
type Pair struct {
	Cert *x509.Certificate
	Key  *ecdsa.PrivateKey
}

// NewKey returns a new private key.
func NewKey() (*ecdsa.PrivateKey, error) { return ecdsa.GenerateKey(elliptic.P256(), rand.Reader) }

// NewCA returns an authority that is valid whatever the clock says, since replacing it would end every credential.
func NewCA(name string) (*Pair, error) {
	return sign(&x509.Certificate{
		Subject:               pkix.Name{CommonName: name},
		NotBefore:             time.Unix(0, 0),
		NotAfter:              Forever(),
		KeyUsage:              x509.KeyUsageCertSign | x509.KeyUsageDigitalSignature,
		IsCA:                  true,
		MaxPathLenZero:        true,
		BasicConstraintsValid: true,
	}, nil)
}

// Leaf describes a certificate to issue. One with Hosts is for a server, and one without is for a client.
type Leaf struct {
	Name     string
	Groups   []string
	Hosts    []string
	NotAfter time.Time
	// Timeless makes it valid from 1970, so that no wrong clock locks its holder out.
	Timeless bool
}

// Issue returns a new key and its certificate, signed by p and with a random serial.
func (p *Pair) Issue(leaf Leaf) (*Pair, error) { return sign(leaf.template(), p) }

// Certify returns a certificate, in PEM, for a key that stays with its holder.
func (p *Pair) Certify(leaf Leaf, key *ecdsa.PublicKey) ([]byte, error) {
	der, err := x509.CreateCertificate(rand.Reader, leaf.template(), p.Cert, key, p.Key)
	if err != nil {
		return nil, fmt.Errorf("sign the certificate of %s: %w", leaf.Name, err)
	}
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), nil
}

func (leaf Leaf) template() *x509.Certificate {
	template := &x509.Certificate{
		Subject:               pkix.Name{CommonName: leaf.Name, Organization: leaf.Groups},
		NotBefore:             time.Now().Add(-backdate),
		NotAfter:              leaf.NotAfter,
		KeyUsage:              x509.KeyUsageDigitalSignature,
		ExtKeyUsage:           []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
		BasicConstraintsValid: true,
	}
	if leaf.Timeless {
		template.NotBefore = time.Unix(0, 0)
	}
	for _, host := range leaf.Hosts {
		template.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}
		if ip := net.ParseIP(host); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else {
			template.DNSNames = append(template.DNSNames, host)
		}
	}
	return template
}

// sign gives template a new key. Without an issuer, the certificate signs itself.
func sign(template *x509.Certificate, issuer *Pair) (*Pair, error) {
	key, err := NewKey()
	if err != nil {
		return nil, fmt.Errorf("make a key for %s: %w", template.Subject.CommonName, err)
	}
	if issuer == nil {
		issuer = &Pair{Cert: template, Key: key}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, issuer.Cert, &key.PublicKey, issuer.Key)
	if err != nil {
		return nil, fmt.Errorf("sign the certificate of %s: %w", template.Subject.CommonName, err)
	}
	cert, err := x509.ParseCertificate(der)
	if err != nil {
		return nil, fmt.Errorf("read the certificate of %s: %w", template.Subject.CommonName, err)
	}
	return &Pair{Cert: cert, Key: key}, nil
}

// Due reports whether a leaf should be replaced by one of a lifetime: it has less than a third of that left or, after the
// clock went back, more than all of it.
func (p *Pair) Due(lifetime time.Duration) bool {
	left := time.Until(p.Cert.NotAfter)
	return left < lifetime/3 || left > lifetime+time.Minute
}

// Serial returns a certificate's serial as Berth's records and commands write it.
func Serial(cert *x509.Certificate) string { return cert.SerialNumber.Text(16) }

// Pool returns a pool with this certificate alone.
func (p *Pair) Pool() *x509.CertPool {
	pool := x509.NewCertPool()
	pool.AddCert(p.Cert)
	return pool
}

// TLS returns the pair for use in a handshake.
func (p *Pair) TLS() *tls.Certificate {
	return &tls.Certificate{Certificate: [][]byte{p.Cert.Raw}, PrivateKey: p.Key, Leaf: p.Cert}
}

// CertPEM returns the certificate.
func (p *Pair) CertPEM() []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: p.Cert.Raw})
}

// KeyPEM returns a private key that this package made or parsed.
func KeyPEM(key *ecdsa.PrivateKey) []byte {
	der, _ := x509.MarshalECPrivateKey(key) // it fails only for an unknown curve
	return pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der})
}

// PEM returns certificate and key together, so that one rename replaces both.
func (p *Pair) PEM() []byte { return slices.Concat(p.CertPEM(), KeyPEM(p.Key)) }

// MarshalText implements encoding.TextMarshaler with PEM.
func (p *Pair) MarshalText() ([]byte, error) { return p.PEM(), nil }

// UnmarshalText reads what PEM wrote.
func (p *Pair) UnmarshalText(text []byte) error {
	pair, err := tls.X509KeyPair(text, text)
	if err != nil {
		return err
	}
	key, ok := pair.PrivateKey.(*ecdsa.PrivateKey)
	if !ok {
		return fmt.Errorf("the key is a %T, not ECDSA", pair.PrivateKey)
	}
	p.Cert, p.Key = pair.Leaf, key
	return nil
}
