package pki

import (
	"crypto/tls"
	"slices"
	"sync"
	"time"
)

// Serving is a server's certificate that follows the server's names and renews itself. It has no timer:
// each use checks it. Its fields must not change after the first use.
type Serving struct {
	CA   *Pair
	Name string
	// Wanted returns the names and addresses that the certificate should carry now, and its lifetime.
	Wanted func() (hosts []string, lifetime time.Duration)

	mu      sync.Mutex
	current *Pair
	hosts   []string
}

// Current returns a certificate that is good now.
func (s *Serving) Current() (*Pair, error) {
	hosts, lifetime := s.Wanted()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.current == nil || s.current.Due(lifetime) || !slices.Equal(hosts, s.hosts) {
		next, err := s.CA.Issue(Leaf{Name: s.Name, Hosts: hosts, NotAfter: time.Now().Add(lifetime), Timeless: true})
		if err != nil {
			return nil, err
		}
		s.current, s.hosts = next, hosts
	}
	return s.current, nil
}

// GetCertificate fits the field of that name in tls.Config.
func (s *Serving) GetCertificate(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	pair, err := s.Current()
	if err != nil {
		return nil, err
	}
	return pair.TLS(), nil
}
