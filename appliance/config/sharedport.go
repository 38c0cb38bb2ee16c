package config

import "strings"

// SharedPort is one port for every cluster, every Ingress and the gateway, which are told apart by TLS server name.
type SharedPort struct {
	// URL is the origin of the gateway. Clusters and Ingresses have names one label below it.
	URL string `json:"url,omitempty"`
	// Listen is the address behind URL. Empty means URL's port on every address, or with Dispatcher no port at all.
	Listen string `json:"listen,omitempty"`
	// CertFile and KeyFile hold a certificate for the name and its wildcard. Otherwise each name gets one from ACMEDirectory.
	CertFile      string `json:"certFile,omitempty"`
	KeyFile       string `json:"keyFile,omitempty"`
	ACMEDirectory string `json:"acmeDirectory,omitempty"`
	// Dispatcher has the Berth in links.relay take the port's connections, and pass them on with their TLS unopened.
	Dispatcher bool `json:"dispatcher,omitempty"`
}

func (c *checker) sharedPort(s *SharedPort, links Links) {
	if *s == (SharedPort{}) {
		return
	}
	s.URL = strings.TrimSuffix(strings.ToLower(s.URL), "/")
	c.require(strings.HasPrefix(s.URL, "https://"), "sharedPort.url", "expected an origin like https://berth.example.org")
	c.certificateSource("sharedPort", s.Listen, s.CertFile, s.KeyFile, s.ACMEDirectory)
	c.require(!s.Dispatcher || links.Relay != "", "sharedPort.dispatcher",
		"this needs links.relay: set it to the ticket that `berth link show` prints on a public Berth")
}
