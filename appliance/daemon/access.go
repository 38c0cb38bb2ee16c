//go:build linux

package daemon

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/controlapi"
	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/internal/durable"
)

const loopback = "127.0.0.1"

func (d *daemon) listenAddress() string {
	return cmp.Or(d.Listen, d.cfg.Load().Listen, net.JoinHostPort(loopback, strconv.Itoa(d.claim.Ports.First)))
}

func (d *daemon) controlAddress() *net.TCPAddr { return d.listener.Addr().(*net.TCPAddr) }

// frontNames returns every name by which a client may know this host. The first goes into kubeconfigs: a public
// name, the fronts' own address, the gateway's name, the host's if it is managed from elsewhere, or else loopback, which never changes.
func (d *daemon) frontNames() []string {
	cfg := d.cfg.Load()
	names := slices.Clone(cfg.PublicNames)
	if bind := net.ParseIP(cfg.Network.Bind); bind != nil && !bind.IsUnspecified() {
		names = append(names, bind.String())
	}
	if cfg.Gateway != nil {
		origin, _ := url.Parse(cfg.Gateway.Endpoint.URL) // the configuration was checked
		names = append(names, origin.Hostname())
	}
	if d.controlAddress().IP.IsLoopback() {
		names = append(names, loopback)
	}
	for _, address := range d.fabric.Host().Addresses {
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

// localHost is where a command on this host finds the control API.
func (d *daemon) localHost() string {
	if ip := d.controlAddress().IP; !ip.IsUnspecified() {
		return ip.String()
	}
	return loopback
}

// adminKubeconfig returns a new one that reaches the control API at host.
func (d *daemon) adminKubeconfig(host string) (api.Kubeconfig, error) {
	admin, err := d.ca.Issue(pki.Leaf{Name: "berth:admin", Groups: []string{controlapi.AdminGroup}, NotAfter: pki.Forever(), Timeless: true})
	if err != nil {
		return api.Kubeconfig{}, err
	}
	// A forwarded port or a name that the daemon does not know of may lie in between, so the client checks a name that never changes.
	server := "https://" + net.JoinHostPort(host, strconv.Itoa(d.controlAddress().Port))
	text, err := pki.Kubeconfig{Name: "berth", Server: server, ServerName: "localhost", ServerCA: d.ca, Client: admin}.Marshal()
	return api.Kubeconfig{Serial: pki.Serial(admin.Cert), Kubeconfig: string(text)}, err
}

// writeAccess loads or makes the control API's authority, and writes the files that clients need.
func (d *daemon) writeAccess() error {
	dir := d.state()
	d.ca = new(pki.Pair)
	text, err := os.ReadFile(dir.ControlCA())
	if errors.Is(err, fs.ErrNotExist) {
		if d.ca, err = pki.NewCA("berth-control@" + d.stamp.Appliance); err == nil {
			err = writeFile(dir.ControlCA(), d.ca.PEM())
		}
	} else if err == nil {
		err = d.ca.UnmarshalText(text)
	}
	if err != nil {
		return fmt.Errorf("load %s: %w; removing it makes a new authority, and ends every admin kubeconfig", dir.ControlCA(), err)
	}
	admin, errAdmin := d.adminKubeconfig(d.localHost())
	monitor, errMonitor := d.ca.Issue(pki.Leaf{Name: "berth:monitor", Groups: []string{controlapi.MonitorGroup}, NotAfter: pki.Forever(), Timeless: true})
	if err := errors.Join(errAdmin, errMonitor); err != nil {
		return err
	}
	return errors.Join(
		writeFile(dir.AdminKubeconfig(), []byte(admin.Kubeconfig)),
		writeFile(dir.MonitorCertificate(), monitor.PEM()),
		writeFile(dir.ControlCACertificate(), d.ca.CertPEM()))
}

// writeFile replaces a file of root's in one step, and returns when its name is on disk too.
func writeFile(path string, content []byte) error {
	if found, err := os.ReadFile(path); err == nil && bytes.Equal(found, content) {
		return nil
	}
	if err := durable.WriteFile(path, content); err != nil {
		return fmt.Errorf("write %s: %w", path, err)
	}
	return nil
}

func writeJSON[T any](path string, value T) error {
	text, err := json.MarshalIndent(value, "", "  ")
	if err != nil {
		return fmt.Errorf("write %s: %w", path, err)
	}
	return writeFile(path, append(text, '\n'))
}
