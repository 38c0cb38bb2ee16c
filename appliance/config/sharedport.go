package config

import (
	"net"
	"strings"
)

// SharedPort is one port for every cluster, every Ingress and the gateway, which are told apart by TLS server name.
type SharedPort struct {
	// URL is the gateway's `https` origin. Clusters and Ingresses get names one label below it.
	URL string `json:"url,omitempty"`
	// Listen is the `HOST:PORT` behind that URL. Unset, it is the URL's port on every address, or with `dispatcher` none.
	Listen string `json:"listen,omitempty"`
	// HTTPListen is the `HOST:PORT` that redirects plain HTTP to that URL's names, or `none`. Unset, it is port 80 if the shared port listens on 443.
	HTTPListen string `json:"httpListen,omitempty"`
	// CertFile holds a certificate for both the name and its wildcard.
	CertFile string `json:"certFile,omitempty"`
	// KeyFile holds its key.
	KeyFile string `json:"keyFile,omitempty"`
	// ACMEDirectory gives each name a certificate in place of those files. Naming one accepts its terms of service.
	ACMEDirectory string `json:"acmeDirectory,omitempty"`
	// Dispatcher has the Berth in `links.relay` carry the port, with its TLS unopened.
	Dispatcher bool `json:"dispatcher,omitempty"`
}

func (c *checker) sharedPort(s *SharedPort, links Links) {
	if *s == (SharedPort{}) {
		return
	}
	s.URL = strings.TrimSuffix(strings.ToLower(s.URL), "/")
	c.require(strings.HasPrefix(s.URL, "https://"), "sharedPort.url", "expected an origin like https://berth.example.org")
	c.certificateSource("sharedPort", s.Listen, s.CertFile, s.KeyFile, s.ACMEDirectory)
	_, _, err := net.SplitHostPort(s.HTTPListen)
	c.require(s.HTTPListen == "" || s.HTTPListen == "none" || err == nil, "sharedPort.httpListen", "expected HOST:PORT, such as :80, or none")
	c.require(!s.Dispatcher || links.Relay != "", "sharedPort.dispatcher",
		"this needs links.relay: set it to the ticket that `berth link show` prints on a public Berth")
}
