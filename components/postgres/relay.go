//go:build linux

package postgres

import (
	"context"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5/pgproto3"
	"golang.org/x/net/netutil"

	"github.com/berth/berth/internal/accept"
	"github.com/berth/berth/internal/duplex"
)

// Evict ends the sessions of all who logged in as the pool's role. Open has changed its password, so only this pool comes back.
func (p *Pool) Evict(ctx context.Context) error {
	defer p.Reset()
	_, err := p.Exec(ctx, `SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename = current_user AND pid <> pg_backend_pid()`)
	if err != nil {
		return fmt.Errorf("end the database's earlier sessions: %w", err)
	}
	return nil
}

// Relay lends the pool's connections to another program, which so needs neither a password nor a way to the server.
// Whoever can connect to the listener is logged in. It returns when ctx has ended and the listener is closed.
func (p *Pool) Relay(ctx context.Context, listener net.Listener) {
	listener = netutil.LimitListener(listener, 2*int(p.Config().MaxConns))
	context.AfterFunc(ctx, func() { listener.Close() })
	var sessions sync.WaitGroup
	accept.Each(listener, func(client net.Conn) { sessions.Go(func() { p.lend(ctx, client) }) })
	sessions.Wait()
}

// lend carries one session. An idle one is ended, so that it returns to the budget. A client's write to a closed unix
// socket fails with nothing sent, which its driver takes as a reason to connect again.
func (p *Pool) lend(ctx context.Context, client net.Conn) {
	ctx, end := context.WithCancel(ctx)
	defer end()
	context.AfterFunc(ctx, func() { client.Close() })
	idle := time.AfterFunc(idleTimeout, end)
	defer idle.Stop()

	greeter := pgproto3.NewBackend(client, client)
	hello, _ := greeter.ReceiveStartupMessage()
	if _, logsIn := hello.(*pgproto3.StartupMessage); !logsIn {
		return
	}
	lent, err := p.Acquire(ctx)
	if err == nil {
		defer lent.Release()
		// What the program set or prepared must not go back into the pool.
		defer lent.Conn().Close(ctx)
		err = lent.Conn().PgConn().SyncConn(ctx)
	}
	if err != nil {
		// The cause would name the server.
		greeter.Send(&pgproto3.ErrorResponse{Severity: "FATAL", Code: pgerrcode.CannotConnectNow, Message: "Berth cannot reach the database"})
		_ = greeter.Flush() // the session ends either way
		return
	}
	session := lent.Conn().PgConn()
	if readOnlySession(session) {
		// A busy program would otherwise keep it long after the database takes writes again.
		defer time.AfterFunc(readOnlyLifetime, end).Stop()
	}
	greeter.Send(&pgproto3.AuthenticationOk{})
	for _, name := range []string{"server_version", "server_encoding", "client_encoding", "standard_conforming_strings", "integer_datetimes", "DateStyle", "TimeZone"} {
		greeter.Send(&pgproto3.ParameterStatus{Name: name, Value: session.ParameterStatus(name)})
	}
	greeter.Send(&pgproto3.ReadyForQuery{TxStatus: 'I'})
	if greeter.Flush() != nil {
		return
	}
	server := session.Conn()
	context.AfterFunc(ctx, func() { server.Close() })
	duplex.Join(watchedConn{client, idle}, watchedConn{server, idle})
}

// A watchedConn restarts the idle timer with each write. It has no CloseWrite, so the session ends when either side hangs up.
type watchedConn struct {
	net.Conn
	idle *time.Timer
}

func (c watchedConn) Write(data []byte) (int, error) {
	c.idle.Reset(idleTimeout)
	return c.Conn.Write(data)
}
