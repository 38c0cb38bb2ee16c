//go:build linux

package server

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/components/process"
	"github.com/berth/berth/internal/sleep"
)

const (
	port = 8200
	// serverName is in no other certificate and resolves nowhere, so the server's can last for good and needs no reload.
	serverName = "openbao.invalid"
	// The server sees its directories under fixed names, so no path of the host's stands in its configuration.
	seenDir     = "/openbao/config"
	seenSockets = "/openbao/sockets"
	configFlag  = "-config=" + seenDir + "/server.hcl"
	// sessions is how many connections to its database the server has at most.
	sessions  = 4
	stopGrace = 500 * time.Millisecond
)

// configuration is valid for OpenBao and for Vault, which ignores the storage settings that it does not know.
// A transaction of OpenBao's may need a second session, so transactions get only half of them.
func configuration(address netip.AddrPort, table string) []byte {
	return fmt.Appendf(nil, `api_addr           = "https://%[1]s"
disable_clustering = true

storage "postgresql" {
  connection_url           = "host=%[3]s user=vault sslmode=disable"
  table                    = "%[6]s"
  skip_create_table        = "true"
  max_parallel             = "%[4]d"
  max_idle_connections     = "%[4]d"
  transaction_max_parallel = "%[5]d"
}

listener "tcp" {
  address                            = "%[1]s"
  tls_cert_file                      = "%[2]s/server.pem"
  tls_key_file                       = "%[2]s/server.pem"
  tls_client_ca_file                 = "%[2]s/ca.crt"
  tls_require_and_verify_client_cert = "true"
  tls_min_version                    = "tls13"
}
`, address, seenDir, seenSockets, sessions, sessions/2, table)
}

func (s *Server) address() netip.AddrPort { return netip.AddrPortFrom(s.options.Network.Address, port) }

// dial reaches the server whatever address it is given, so no redirect leads elsewhere.
func (s *Server) dial(ctx context.Context, _, _ string) (net.Conn, error) {
	client, err := s.options.CA.Issue(pki.Leaf{Name: "berth", NotAfter: time.Now().Add(time.Hour)})
	if err != nil {
		return nil, err
	}
	dialer := tls.Dialer{
		NetDialer: &net.Dialer{Timeout: patience},
		Config:    &tls.Config{ServerName: serverName, RootCAs: s.options.CA.Pool(), Certificates: []tls.Certificate{*client.TLS()}, MinVersion: tls.VersionTLS13},
	}
	return dialer.DialContext(ctx, "tcp", s.address().String())
}

func (p Place) adopt() (*process.Process, error) {
	return process.Adopt(p.Group, p.User, func(args []string) bool { return slices.Contains(args, configFlag) })
}

// Clear ends a server that a previous daemon left, and that this one will not run.
func (p Place) Clear() error {
	left, err := p.adopt()
	if left == nil {
		return err
	}
	return left.Stop(unix.SIGTERM, stopGrace)
}

func (s *Server) start(ctx context.Context, table string) error {
	if !sleep.For(ctx, time.Second-time.Since(s.startedAt)) {
		return context.Cause(ctx)
	}
	o := s.options
	program, err := o.Program(ctx)
	if err != nil {
		return err
	}
	if err := s.writeFiles(table); err != nil {
		return fmt.Errorf("write the vault's configuration: %w", err)
	}
	s.startedAt = time.Now()
	s.process, err = process.Start(process.Spec{
		Args: []string{program, "server", configFlag},
		// It shares the members' memory. Vault would lock its own, which takes a capability, and OpenBao has no such setting.
		Env:  []string{"HOME=/tmp", "GOMAXPROCS=2", "GOMEMLIMIT=256MiB", "VAULT_DISABLE_MLOCK=true"},
		User: o.User, Hostname: o.Hostname, Group: o.Group, Network: o.Network.Namespace, Log: o.LogFile,
		Mounts: []process.Mount{{Source: program}, {Source: o.Dir, Target: seenDir}, {Source: o.Sockets, Target: seenSockets}},
	})
	return err
}

func (s *Server) writeFiles(table string) error {
	o := s.options
	serving, err := o.CA.Issue(pki.Leaf{Name: "vault", Hosts: []string{serverName}, NotAfter: pki.Forever(), Timeless: true})
	if err != nil {
		return err
	}
	if err := errors.Join(os.MkdirAll(o.Dir, 0o750), os.Chown(o.Dir, 0, o.User), os.MkdirAll(filepath.Dir(o.LogFile), 0o750)); err != nil {
		return err
	}
	for name, content := range map[string][]byte{"server.hcl": configuration(s.address(), table), "server.pem": serving.PEM(), "ca.crt": o.CA.CertPEM()} {
		path := filepath.Join(o.Dir, name)
		if err := errors.Join(os.WriteFile(path, content, 0o640), os.Chown(path, 0, o.User)); err != nil {
			return err
		}
	}
	return nil
}

// stop need not be gentle: every write is in PostgreSQL already.
func (s *Server) stop() {
	if s.process != nil {
		if err := s.process.Stop(unix.SIGTERM, stopGrace); err != nil {
			s.options.Log.Warn("the cluster's vault did not stop", "err", err)
		}
	}
	s.transport.CloseIdleConnections()
}
