//go:build linux

package rig

import (
	"context"
	"fmt"
	"io"
	"net"
	"path/filepath"
	"testing"
	"time"

	"github.com/berth/berth/appliance/api"
)

// A Group is two appliances with a cable between them, and one each to a third host that has their PostgreSQL.
type Group struct {
	Provider *Daemon
	Hosts    [2]*Host
	KeyFile  string
}

// NewGroup starts only the provider.
func NewGroup(t testing.TB) *Group {
	// Another appliance's server stands for the external one, with a user who has only the documented rights.
	g := &Group{Provider: NewHost(t).Serve(""), KeyFile: filepath.Join(t.TempDir(), "vault.key")}
	g.Provider.SharePostgres(g.Provider.Listen(":5432"))
	for i := range g.Hosts {
		g.Hosts[i] = NewHost(t)
		g.Hosts[i].Cable(fmt.Sprint("db", i), fmt.Sprintf("192.168.%d.2/24", i), g.Provider.Host, fmt.Sprintf("192.168.%d.1/24", i))
	}
	g.Hosts[0].Cable("lan", "192.168.7.10/24", g.Hosts[1], "192.168.7.11/24")
	return g
}

// SharePostgres lets the user "hired" in at a listener, with the password "secret".
func (d *Daemon) SharePostgres(at net.Listener) {
	d.LendPostgres("secret")
	go forward(at, "/run/berth/"+d.Status.Appliance+"/postgres/.s.PGSQL.5432")
}

func forward(from net.Listener, socket string) {
	for {
		near, err := from.Accept()
		if err != nil {
			return
		}
		go func() {
			defer near.Close()
			if far, err := new(net.Dialer).DialContext(context.Background(), "unix", socket); err == nil {
				go func() { _, _ = io.Copy(far, near); far.Close() }()
				_, _ = io.Copy(near, far)
			}
		}()
	}
}

// Config returns an appliance's configuration, with more settings of its group in YAML's flow style.
func (g *Group) Config(i int, more string) string {
	return fmt.Sprintf("postgres: {url: 'postgres://hired:secret@192.168.%d.1/postgres?sslmode=disable'}\nvault: {keyFile: %q}\n"+
		"publicNames: [192.168.7.1%[1]d]\ngroup: {name: rack, address: 192.168.7.1%[1]d, %[3]s}\n", i, g.KeyFile, more)
}

// Plug raises or lowers an appliance's cable to the database.
func (g *Group) Plug(i int, up bool) { g.Provider.SetLink(fmt.Sprint("db", i), up) }

// AwaitTakeover returns when a cluster is Ready on this appliance and takes a write there.
func (d *Daemon) AwaitTakeover(cluster *Cluster) {
	d.T.Helper()
	Eventually(d.T, func() error {
		if now := d.Object(cluster.Name); now.Status.Appliance != d.Status.Appliance || now.Phase() != api.PhaseReady {
			return fmt.Errorf("the cluster is %s on %s", now.Phase(), now.Status.Appliance)
		}
		return nil
	})
	cluster.Kubectl("annotate", "namespace", "default", "--overwrite", "at="+time.Now().String())
}

// AwaitNoMembers waits until this appliance runs no process of an instance.
func (d *Daemon) AwaitNoMembers(instance string) {
	d.T.Helper()
	Eventually(d.T, func() error {
		if d.Group().Child(instance).Populated() {
			return fmt.Errorf("appliance %s still runs the cluster's members", d.Status.Appliance)
		}
		return nil
	})
}
