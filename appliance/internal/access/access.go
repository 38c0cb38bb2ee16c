//go:build linux

// Package access knows how clients reach this appliance: its names, the control API's certificates, and the files that hold them.
package access

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/state"
	"github.com/berth/berth/components/controlapi"
	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/netns"
)

const loopback = "127.0.0.1"

// Access is safe for concurrent use once WriteFiles has returned.
type Access struct {
	Config  func() *config.Config
	Network interface{ Host() netns.Host }
	// Control is where the control API listens.
	Control *net.TCPAddr
	// CA is the control API's certificate authority. WriteFiles sets it.
	CA *pki.Pair
}

// Names returns every name by which a client may know this host. The first goes into kubeconfigs: a public name, the
// address in network.bind, the gateway's name, the host's address if it is managed from elsewhere, or else loopback, which never changes.
func (a *Access) Names() []string {
	cfg := a.Config()
	names := slices.Clone(cfg.PublicNames)
	if bind := net.ParseIP(cfg.Network.Bind); bind != nil && !bind.IsUnspecified() {
		names = append(names, bind.String())
	}
	if cfg.Gateway != nil {
		origin, _ := url.Parse(cfg.Gateway.Endpoint.URL) // the configuration was checked
		names = append(names, origin.Hostname())
	}
	if a.Control.IP.IsLoopback() {
		names = append(names, loopback)
	}
	for _, address := range a.Network.Host().Addresses {
		names = append(names, address.String())
	}
	names = append(names, loopback, "::1", "localhost", cfg.FQDN)
	own, _ := os.Hostname() // without one the name is empty
	for _, name := range []string{cfg.Hostname, strings.ToLower(own)} {
		if len(validation.IsDNS1123Label(name)) == 0 {
			names = append(names, name, name+".local")
		}
	}
	seen := map[string]bool{"": true}
	return slices.DeleteFunc(names, func(name string) bool {
		defer func() { seen[name] = true }()
		return seen[name]
	})
}

// PublicAddress returns the IP address at which others are told to find this host.
func (a *Access) PublicAddress() netip.Addr {
	for _, name := range a.Names() {
		if address, err := netip.ParseAddr(name); err == nil && (!address.IsLoopback() || name == a.Config().Network.Bind) {
			return address
		}
	}
	return netip.MustParseAddr(loopback)
}

// GroupAddress returns where the other appliances of a group reach this one.
func (a *Access) GroupAddress() string {
	cfg, address := a.Config(), loopback
	if bind := net.ParseIP(cfg.Network.Bind); bind != nil && !bind.IsUnspecified() {
		address = bind.String()
	} else if addresses := a.Network.Host().Addresses; len(addresses) > 0 {
		address = addresses[0].String()
	}
	return cmp.Or(cfg.Group.Address, address)
}

// localHost is where a command on this host finds the control API.
func (a *Access) localHost() string {
	if ip := a.Control.IP; !ip.IsUnspecified() {
		return ip.String()
	}
	return loopback
}

func (a *Access) url(host string) string {
	return "https://" + net.JoinHostPort(host, strconv.Itoa(a.Control.Port))
}

// Origin returns where a browser reaches the control API, given the Host header of a request to it.
func (a *Access) Origin(requestHost string) string {
	// If the machine is managed from elsewhere, a command may run on it while the browser is on another.
	if host, _, _ := net.SplitHostPort(requestHost); host == a.localHost() && a.Control.IP.IsUnspecified() {
		return a.url(a.Names()[0])
	}
	return "https://" + requestHost
}

// ServingCertificate returns the control API's certificate, which follows the host's names.
func (a *Access) ServingCertificate() *pki.Serving {
	return &pki.Serving{CA: a.CA, Name: "berth", Wanted: func() ([]string, time.Duration) {
		// The server reloads its certificate only once a minute, so the lifetime has a floor.
		return append(a.Names(), a.localHost()), max(time.Duration(a.Config().Certificates.Lifetime), time.Hour)
	}}
}

// AdminKubeconfig returns a new kubeconfig that reaches the control API at host.
func (a *Access) AdminKubeconfig(host string) (api.Kubeconfig, error) {
	admin, err := a.CA.Issue(pki.Leaf{Name: "berth:admin", Groups: []string{controlapi.AdminGroup}, NotAfter: pki.Forever(), Timeless: true})
	if err != nil {
		return api.Kubeconfig{}, err
	}
	// A forwarded port or a name that the daemon does not know of may lie in between, so the client checks a name that never changes.
	text, err := pki.Kubeconfig{Name: "berth", Server: a.url(host), ServerName: "localhost", ServerCA: a.CA, Client: admin}.Marshal()
	return api.Kubeconfig{Serial: pki.Serial(admin.Cert), Kubeconfig: string(text)}, err
}

// WriteFiles loads or makes the control API's authority, and writes the files that clients need.
func (a *Access) WriteFiles(dir state.Dir, appliance string) error {
	a.CA = new(pki.Pair)
	text, err := os.ReadFile(dir.ControlCA())
	if errors.Is(err, fs.ErrNotExist) {
		if a.CA, err = pki.NewCA("berth-control@" + appliance); err == nil {
			err = state.WriteFile(dir.ControlCA(), a.CA.PEM())
		}
	} else if err == nil {
		err = a.CA.UnmarshalText(text)
	}
	if err != nil {
		return fmt.Errorf("load %s: %w; removing it makes a new authority, and ends every admin kubeconfig", dir.ControlCA(), err)
	}
	admin, errAdmin := a.AdminKubeconfig(a.localHost())
	monitor, errMonitor := a.CA.Issue(pki.Leaf{Name: "berth:monitor", Groups: []string{controlapi.MonitorGroup}, NotAfter: pki.Forever(), Timeless: true})
	if err := errors.Join(errAdmin, errMonitor); err != nil {
		return err
	}
	return errors.Join(
		state.WriteFile(dir.AdminKubeconfig(), []byte(admin.Kubeconfig)),
		state.WriteFile(dir.MonitorCertificate(), monitor.PEM()),
		state.WriteFile(dir.ControlCACertificate(), a.CA.CertPEM()))
}
