//go:build linux

package postgres_test

import (
	"crypto/tls"
	"io"
	"net"
	"path/filepath"
	"testing"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/berth/berth/components/postgres"
)

// A proxy puts an embedded server on a TCP port, as a hosted service has one.
type proxy struct {
	to postgres.Embedded
	// tls is nil for a server without TLS.
	tls *tls.Config
	// rewrite, if set, replaces each simple query.
	rewrite func(query string) string
}

// listen returns the address, which serves until the test ends.
func (p proxy) listen(t *testing.T, host string) string {
	t.Helper()
	listener, err := net.Listen("tcp", host+":0")
	must(t, err)
	t.Cleanup(func() { listener.Close() })
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			go p.carry(client)
		}
	}()
	return listener.Addr().String()
}

func (p proxy) carry(client net.Conn) {
	defer client.Close()
	from := pgproto3.NewBackend(client, client)
	message, err := from.ReceiveStartupMessage()
	if _, asks := message.(*pgproto3.SSLRequest); asks {
		if p.tls == nil {
			_, _ = client.Write([]byte("N"))
		} else {
			_, _ = client.Write([]byte("S"))
			client = tls.Server(client, p.tls)
			from = pgproto3.NewBackend(client, client)
		}
		message, err = from.ReceiveStartupMessage()
	}
	server, errDial := net.Dial("unix", filepath.Join(p.to.Sockets, ".s.PGSQL.5432"))
	if errDial != nil {
		return
	}
	defer server.Close()
	go func() { _, _ = io.Copy(client, server) }()
	for to := pgproto3.NewFrontend(server, server); err == nil; message, err = from.Receive() {
		if query, ok := message.(*pgproto3.Query); ok && p.rewrite != nil {
			query.String = p.rewrite(query.String)
		}
		if to.Send(message); to.Flush() != nil {
			return
		}
	}
}
