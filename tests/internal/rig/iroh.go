//go:build linux

package rig

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/berth/berth/components/programs"
)

// irohRelayAddress is also in tests/iroh/standin/main.rs.
const irohRelayAddress = "11.0.200.2"

// IrohRelay is the URL of the relay that StartIrohRelay runs. It is plain http, since dumbpipe trusts only the web's authorities.
// Without TLS the relay does not tell peers their public addresses, so none finds a way past it through a NAT.
const IrohRelay = "http://" + irohRelayAddress + ":3340"

// IrohTool returns the path of something that `make iroh-tools` has put into the cache.
func (h *Host) IrohTool(name string) string {
	h.T.Helper()
	path := filepath.Join(cacheDir(), "iroh-tools", name)
	if _, err := os.Stat(path); err != nil {
		h.T.Fatalf("%v: run make iroh-tools", err)
	}
	return path
}

// Dumbpipe returns the path of the stock program.
func (h *Host) Dumbpipe() string {
	h.T.Helper()
	path, err := programs.Cache(cacheDir()).FindDumbpipe("")
	Check(h.T, err)
	return path
}

// StandIn returns the path of a dumbpipe that listens at IrohRelay. It dials with the stock program.
func (h *Host) StandIn() string { return h.IrohTool("stand-in") }

// StartIrohRelay runs n0's relay on a public host of its own, until the test ends.
func (i *Internet) StartIrohRelay() {
	t := i.T
	t.Helper()
	h := NewHost(t)
	i.Cable("relay", "11.0.200.1/24", h, irohRelayAddress+"/24")
	h.RouteVia("11.0.200.1")
	address := irohRelayAddress + ":3340"
	relay := h.Command(h.IrohTool("iroh-relay"), "--dev", "--config-path", h.File(fmt.Sprintf("http_bind_addr = %q\nenable_metrics = false\n", address)))
	relay.Stderr = os.Stderr
	h.Start(relay)
	t.Cleanup(func() { _, _ = relay.Process.Kill(), relay.Wait() })
	Eventually(t, func() error {
		conn, err := i.Dial(t.Context(), "tcp", address)
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

// WithStandInGuests gives a host a copy of the guest image in which the stand-in has taken dumbpipe's place.
func (h *Host) WithStandInGuests() *Host {
	h.T.Helper()
	return h.WithChangedImage(h.StandInEdits())
}

// StandInEdits are the commands for WithChangedImage that put the stand-in in dumbpipe's place.
func (h *Host) StandInEdits() string {
	return fmt.Sprintf("cd /usr/local/bin\nrm dumbpipe\nwrite %q dumbpipe\n", h.StandIn())
}
