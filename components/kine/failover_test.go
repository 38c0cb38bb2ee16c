//go:build linux

package kine_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/kubernetes"
	"go.uber.org/zap"

	"github.com/berth/berth/components/kine"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/postgres/pgtest"
)

// served is a store with a client.
type served struct {
	t      *testing.T
	store  *kine.Store
	client *kubernetes.Client
}

func serve(t *testing.T, server *postgres.Server, name string, options kine.Options) *served {
	t.Helper()
	dir, err := os.MkdirTemp("", "kine")
	must(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	options.Database = postgres.Database{Name: name, Create: true, Connections: 2}
	options.Socket, options.Log = filepath.Join(dir, "socket"), slog.New(slog.DiscardHandler)
	s := &served{t: t}
	s.store, err = kine.Open(t.Context(), server, options)
	must(t, err)
	t.Cleanup(s.store.Close)
	s.client, err = kubernetes.New(clientv3.Config{Endpoints: []string{"unix://" + options.Socket}, Logger: zap.NewNop()})
	must(t, err)
	t.Cleanup(func() { s.client.Close() })
	return s
}

// write creates keys and returns the last revision.
func (s *served) write(keys ...string) int64 {
	s.t.Helper()
	for _, key := range keys {
		must(s.t, create(s.t.Context(), s.client, key, "x"))
	}
	return s.store.Revision()
}

func (s *served) list() (keys string, revision int64) {
	s.t.Helper()
	found, err := s.client.List(s.t.Context(), "/", kubernetes.ListOptions{})
	must(s.t, err)
	for _, kv := range found.Kvs {
		keys += string(kv.Key)
	}
	return keys, found.Revision
}

func (s *served) watch(after int64) clientv3.WatchChan {
	ctx, cancel := context.WithTimeout(s.t.Context(), time.Minute)
	s.t.Cleanup(cancel)
	return s.client.Watch(ctx, "/", clientv3.WithPrefix(), clientv3.WithRev(after+1))
}

// checkRelisted expects that a client who has seen a revision must list again, gets these keys, and can watch on from there.
func (s *served) checkRelisted(seen int64, want string) {
	s.t.Helper()
	if err := new(<-s.watch(seen)).Err(); !errors.Is(err, rpctypes.ErrCompacted) {
		s.t.Errorf("a watch from before the loss gives %v", err)
	}
	keys, revision := s.list()
	if keys != want || revision <= seen {
		s.t.Errorf("the list is %s at revision %d, want %s beyond %d", keys, revision, want, seen)
	}
	events := s.watch(revision)
	s.write("/next")
	if batch := <-events; len(batch.Events) != 1 || string(batch.Events[0].Kv.Key) != "/next" {
		s.t.Errorf("a watch from the list gives %v, %v", batch.Events, batch.Err())
	}
}

func (s *served) checkLost(want bool) {
	s.t.Helper()
	if at := s.store.Health().LostAt; at.IsZero() == want {
		s.t.Errorf("the time of the loss is %v, want one: %t", at, want)
	}
}

func loseAfter(t *testing.T, table *pgx.Conn, revision int64) {
	t.Helper()
	pgtest.Exec(t, table, fmt.Sprint(`DELETE FROM kine WHERE id > `, revision))
}

// endSessions ends all others in a connection's database, as a failover does.
const endSessions = `SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()`

func TestFailover(t *testing.T) {
	t.Parallel()
	options := pgtest.Options(t)
	server := pgtest.Start(t, options)
	run := func(name string, test func(t *testing.T, name string)) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, name)
		})
	}

	run("idle", func(t *testing.T, name string) {
		s := serve(t, server, name, kine.Options{})
		table := pgtest.Superuser(t, options, name)
		s.write("/a", "/deleted")
		must(t, s.store.Erase(t.Context(), "/deleted"))
		kept := s.write("/b")
		must(t, s.store.Erase(t.Context(), "/b"))
		seen := s.write("/lost")
		events := s.watch(seen)
		loseAfter(t, table, kept)
		for batch := range events {
			if len(batch.Events) > 0 {
				t.Errorf("the open watch goes on with %v", batch.Events)
			}
		}
		s.checkRelisted(seen, "/a/b")
		s.checkLost(true)
		var rows int
		if must(t, table.QueryRow(t.Context(), `SELECT count(*) FROM kine WHERE name = '/deleted'`).Scan(&rows)); rows != 0 {
			t.Errorf("%d rows from before the loss will never be compacted", rows)
		}
	})

	for name, turn := range map[string]*kine.Turn{"writing": nil, "writing_in_turn": {Epoch: 2, Held: func() bool { return true }}} {
		run(name, func(t *testing.T, name string) {
			s := serve(t, server, name, kine.Options{Turn: turn})
			table := pgtest.Superuser(t, options, name)
			kept, seen := s.write("/a"), s.write("/lost")
			if loseAfter(t, table, kept); turn != nil {
				pgtest.Exec(t, table, `UPDATE berth_writer SET epoch = 1`)
			}
			s.write("/b")
			s.checkRelisted(seen, "/a/b")
			s.checkLost(true)
		})
	}

	run("reading", func(t *testing.T, name string) {
		s := serve(t, server, name, kine.Options{})
		table := pgtest.Superuser(t, options, name)
		kept, seen := s.write("/a"), s.write("/lost")
		loseAfter(t, table, kept)
		pgtest.Exec(t, table, endSessions)
		if keys, revision := s.list(); revision == seen && keys != "/a/lost" {
			t.Errorf("revision %d now has only %s", seen, keys)
		}
		s.checkRelisted(seen, "/a")
	})

	run("closed", func(t *testing.T, name string) {
		watermark := kine.Options{Watermark: filepath.Join(t.TempDir(), "revision")}
		s := serve(t, server, name, watermark)
		kept := s.write("/a")
		s.store.Close()
		s = serve(t, server, name, watermark)
		s.checkLost(false)
		seen := s.write("/lost")
		s.store.Close()
		loseAfter(t, pgtest.Superuser(t, options, name), kept)
		s = serve(t, server, name, watermark)
		s.checkRelisted(seen, "/a")
		s.checkLost(true)
	})

	run("many_writers", func(t *testing.T, name string) {
		s, other := serve(t, server, name, kine.Options{ManyWriters: true}), serve(t, server, name, kine.Options{ManyWriters: true})
		seen := s.write("/a", "/lost")
		other.list()
		// An appliance that had yet to hear of the lost row has used its revision again.
		pgtest.Exec(t, pgtest.Superuser(t, options, name), `UPDATE kine SET name = '/b' WHERE name = '/lost'`)
		s.list()
		s.checkRelisted(seen, "/a/b")
		must(t, s.store.Erase(t.Context(), "/next"))
		other.list()
		other.checkRelisted(seen, "/a/b")
		if s.store.Health().LostAt.IsZero() && other.store.Health().LostAt.IsZero() {
			t.Error("neither store reports the loss")
		}
	})

	run("read_only", func(t *testing.T, name string) {
		s := serve(t, server, name, kine.Options{})
		table := pgtest.Superuser(t, options, name)
		awaitWritable := func(want bool) {
			t.Helper()
			pgtest.Eventually(t, func() error {
				if (s.store.Health().Unwritable == nil) != want {
					return fmt.Errorf("the store is %+v", s.store.Health())
				}
				return nil
			})
		}
		kept, seen := s.write("/a"), s.write("/b")
		pgtest.Exec(t, table, `ALTER DATABASE read_only SET default_transaction_read_only = on`, endSessions)
		awaitWritable(false)
		if err := create(t.Context(), s.client, "/refused", "x"); !strings.Contains(fmt.Sprint(err), "read-only") {
			t.Errorf("a write gives %v", err)
		}

		t.Log("a replica that lags gives no wrong answer, and has lost nothing once it has caught up")
		pgtest.Exec(t, table, `CREATE TABLE replayed AS SELECT * FROM kine WHERE name = '/b'`)
		loseAfter(t, table, kept)
		pgtest.Exec(t, table, endSessions)
		brief, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if found, err := s.client.Get(brief, "/b", kubernetes.GetOptions{}); err == nil {
			t.Errorf("a read gives %v", found.KV)
		}
		pgtest.Exec(t, table, `INSERT INTO kine TABLE replayed`, `ALTER DATABASE read_only RESET default_transaction_read_only`)
		awaitWritable(true)
		if revision := s.write("/c"); revision != seen+1 {
			t.Errorf("revision %d follows %d", revision, seen)
		}
		s.checkLost(false)

		t.Log("a refusal for another cause shows too")
		pgtest.Exec(t, table, `REVOKE INSERT ON kine FROM read_only`)
		if err := create(t.Context(), s.client, "/d", "x"); err == nil || s.store.Health().Unwritable == nil {
			t.Errorf("a write gives %v, and the store is %+v", err, s.store.Health())
		}
		pgtest.Exec(t, table, `GRANT INSERT ON kine TO read_only`)
		s.write("/d")
		awaitWritable(true)
	})
}
