//go:build linux

package kine_test

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/kubernetes"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/berth/berth/components/kine"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/postgres/pgtest"
)

func TestMain(m *testing.M) {
	postgres.RunHelper(os.Args)
	kine.RouteLogs(slog.New(slog.DiscardHandler))
	m.Run()
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// open serves a database, and returns a client and the function that closes both.
func open(t *testing.T, server *postgres.Server, name string) (*kubernetes.Client, func()) {
	t.Helper()
	return openWith(t, server, name, kine.Options{})
}

func openWith(t *testing.T, server *postgres.Server, name string, options kine.Options) (*kubernetes.Client, func()) {
	t.Helper()
	dir, err := os.MkdirTemp("", "kine")
	must(t, err)
	socket := filepath.Join(dir, "socket")
	options.Database, options.Socket, options.Log = postgres.Database{Name: name, Create: true, Connections: 4}, socket, slog.New(slog.DiscardHandler)
	store, err := kine.Open(t.Context(), server, options)
	must(t, err)
	client, err := kubernetes.New(clientv3.Config{Endpoints: []string{"unix://" + socket}, Logger: zap.NewNop()})
	must(t, err)
	return client, func() {
		client.Close()
		store.Close()
		os.RemoveAll(dir)
	}
}

func create(ctx context.Context, client *kubernetes.Client, key, value string) error {
	response, err := client.OptimisticPut(ctx, key, []byte(value), 0, kubernetes.PutOptions{})
	if err == nil && !response.Succeeded {
		err = fmt.Errorf("%s exists", key)
	}
	return err
}

func TestConcurrentWritesReachALateWatchOnceAndInOrder(t *testing.T) {
	t.Parallel()
	const writers, each = 16, 40
	server := pgtest.Start(t, pgtest.Options(t))
	client, closeStore := open(t, server, "store")
	var all errgroup.Group
	for w := range writers {
		all.Go(func() error {
			for i := range each {
				// The values outgrow the memory of recent events.
				if err := create(t.Context(), client, fmt.Sprintf("/keys/%d/%03d", w, i), strings.Repeat("x", 4<<10)); err != nil {
					return err
				}
			}
			return nil
		})
	}
	must(t, all.Wait())
	closeStore()

	client, closeStore = open(t, server, "store")
	defer closeStore()
	must(t, create(t.Context(), client, "/keys/last", ""))
	seen, revision := map[string]bool{}, int64(1)
	for batch := range client.Watch(t.Context(), "/keys/", clientv3.WithPrefix(), clientv3.WithRev(2)) {
		must(t, batch.Err())
		for _, event := range batch.Events {
			if revision++; event.Kv.ModRevision != revision || seen[string(event.Kv.Key)] {
				t.Fatalf("got %s at revision %d, want a new key at %d", event.Kv.Key, event.Kv.ModRevision, revision)
			}
			seen[string(event.Kv.Key)] = true
		}
		if seen["/keys/last"] {
			break
		}
	}
	if len(seen) != writers*each+1 {
		t.Errorf("the watch saw %d keys, want %d", len(seen), writers*each+1)
	}
}
