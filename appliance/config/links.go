package config

import (
	"fmt"
	"net/netip"
	"regexp"
	"strings"
)

// Links says how this machine and its guests are reached through NAT, and which other machines it relays for.
type Links struct {
	// Port is the TCP and UDP port that takes links. Unset, Berth picks a free one from 18000 on and keeps it.
	Port int `json:"port,omitempty"`
	// Addresses are up to 8 IPv4 addresses at which others reach that port. Unset, they are the host's own.
	Addresses []string `json:"addresses,omitempty"`
	// Relay is the ticket of the public Berth that this machine and its guests are reached through. `berth link show` prints a machine's
	// ticket and key.
	Relay string `json:"relay,omitempty"`
	// Peers are the keys of the machines that this one is relay and dispatcher for.
	Peers []string `json:"peers,omitempty"`
	// Dispatcher gives the apps of those peers `https` origins.
	Dispatcher Dispatcher `json:"dispatcher,omitzero"`
}

// Dispatcher describes the origin below whose name the apps of peers get theirs.
type Dispatcher struct {
	// URL is the `https` origin below whose name they get theirs.
	URL string `json:"url,omitempty"`
	// Listen is the `HOST:PORT` behind that URL. Unset, it is the URL's port on every address.
	Listen string `json:"listen,omitempty"`
	// CertFile holds a wildcard certificate for those names.
	CertFile string `json:"certFile,omitempty"`
	// KeyFile holds its key.
	KeyFile string `json:"keyFile,omitempty"`
	// ACMEDirectory gives each name a certificate in place of those files. Naming one accepts its terms of service.
	ACMEDirectory string `json:"acmeDirectory,omitempty"`
}

func (c *checker) links(l *Links) {
	matches := func(pattern string, value *string) bool {
		*value = strings.ToLower(strings.TrimSpace(*value))
		return regexp.MustCompile(pattern).MatchString(*value)
	}
	c.require(l.Port >= 0 && l.Port <= 65535, "links.port", "expected 1 to 65535")
	c.require(len(l.Addresses) <= 8, "links.addresses", "a ticket holds at most 8 addresses")
	for i, text := range l.Addresses {
		addr, err := netip.ParseAddr(text)
		c.require(err == nil && addr.Is4() && !addr.IsUnspecified(), fmt.Sprintf("links.addresses[%d]", i),
			"%.60q is not an IPv4 address: leave out any port", text)
	}
	c.require(l.Relay == "" || matches(`^berth[a-z2-7]{55,}$`, &l.Relay), "links.relay",
		"this is not a ticket: copy the one that `berth link show` prints on the public Berth")
	for i := range l.Peers {
		c.require(matches(`^[a-z2-7]{52}$`, &l.Peers[i]), fmt.Sprintf("links.peers[%d]", i),
			"this is not a key: copy the one that `berth link show` prints on that machine")
	}
	if d := l.Dispatcher; d != (Dispatcher{}) {
		c.require(strings.HasPrefix(strings.ToLower(d.URL), "https://"), "links.dispatcher.url", "expected an origin like https://apps.example.org")
		c.certificateSource("links.dispatcher", d.Listen, d.CertFile, d.KeyFile, d.ACMEDirectory)
	}
}

func (c *checker) certificateSource(at, listen, certFile, keyFile, acmeDirectory string) {
	c.require((certFile == "") == (keyFile == "") && (certFile == "") != (acmeDirectory == ""), at,
		"give either certFile and keyFile, or an acmeDirectory whose terms you accept")
	c.absolute(at+".certFile", certFile)
	c.absolute(at+".keyFile", keyFile)
	if listen != "" {
		c.add(at+".listen", CheckListen(listen))
	}
}
