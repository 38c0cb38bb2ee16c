//go:build linux

package peer

import (
	"crypto/tls"
	"fmt"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/tests/internal/rig"
)

// OAuth takes only names that look public, on port 443. These are the PDS's, and one for a Berth on the same host.
const (
	PublicPDS = "pds.pier.internal"
	Berth     = "berth.pier.internal"

	// pdsAddress is not on loopback, whose port 443 a guest could not tell from Berth's.
	pdsAddress = "10.77.0.2"
)

// Public is a PDS on https, with an authority that every command on its host trusts.
type Public struct {
	*Peer
	CA *pki.Pair
	// CAFile has that authority, and CertFile a certificate and its key for Berth and the names below it.
	CAFile, CertFile string
}

// StartPublic runs the servers until the test ends. The handles NAME.test of these names resolve.
func StartPublic(h *rig.Host, names ...string) *Public {
	t := h.T
	t.Helper()
	ca, err := pki.NewCA("test")
	rig.Check(t, err)
	hosts := []string{PublicPDS}
	for _, name := range names {
		hosts = append(hosts, name+".test")
	}
	leaf, err := ca.Issue(pki.Leaf{Hosts: append([]string{Berth, "*." + Berth}, hosts...), NotAfter: time.Now().Add(24 * time.Hour)})
	rig.Check(t, err)
	p := &Public{CA: ca, CAFile: h.File(string(ca.CertPEM())), CertFile: h.File(string(leaf.PEM()))}
	h.Env = append(h.Env, "NODE_EXTRA_CA_CERTS="+p.CAFile, "SSL_CERT_FILE="+p.CAFile)

	// The tests have a mount namespace of their own, so nothing else sees this file.
	table := h.File(fmt.Sprintf("127.0.0.1 localhost %s\n%s %s\n", Berth, pdsAddress, strings.Join(hosts, " ")))
	rig.Check(t, unix.Mount(table, "/etc/hosts", "", unix.MS_BIND, ""))
	t.Cleanup(func() { rig.Check(t, unix.Unmount("/etc/hosts", unix.MNT_DETACH)) })

	h.AddAddress("lo", pdsAddress+"/32")
	p.Peer = start(h, PublicPDS)
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: "localhost"})
	proxy.Transport = p.http.Transport
	server := &http.Server{Handler: proxy, ReadHeaderTimeout: time.Minute, TLSConfig: &tls.Config{Certificates: []tls.Certificate{*leaf.TLS()}}}
	listener := h.Listen(pdsAddress + ":443")
	go func() { _ = server.ServeTLS(listener, "", "") }()
	t.Cleanup(func() { _ = server.Close() })
	return p
}

// Access returns where the servers are, as the inside of a flow mapping under market. Nothing answers at down.test.
func (p *Public) Access() string {
	return fmt.Sprintf(`plcUrl: %q, caFile: %q, hosts: {%s: "%s:443", test: "%[4]s:443", %s: "127.0.0.1:443", "localhost:2583": "127.0.0.1:2583", down.test: "127.0.0.1:1"}`,
		PLC, p.CAFile, PublicPDS, pdsAddress, Berth)
}

// Endpoint returns, as a flow mapping, the origin of Berth's name with a prefix such as "" or "bidder.".
func (p *Public) Endpoint(prefix string) string {
	return fmt.Sprintf(`{url: "https://%s%s", listen: "127.0.0.1:443", certFile: %q, keyFile: %[3]q}`, prefix, Berth, p.CertFile)
}

// Client returns a client on the host that trusts the authority.
func (p *Public) Client() *http.Client {
	return &http.Client{Transport: &http.Transport{DialContext: p.host.Dial, TLSClientConfig: &tls.Config{RootCAs: p.CA.Pool()}}}
}
