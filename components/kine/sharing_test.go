//go:build linux

package kine_test

import (
	"fmt"
	"log/slog"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/kubernetes"
	"golang.org/x/sync/errgroup"

	"github.com/berth/berth/components/kine"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/postgres/pgtest"
)

func TestTurns(t *testing.T) {
	t.Parallel()
	server, ctx := pgtest.Start(t, pgtest.Options(t)), t.Context()
	var lapsed atomic.Bool
	write := func(to *kubernetes.Client, key string) string {
		_, err := to.OptimisticPut(ctx, key, []byte("x"), 0, kubernetes.PutOptions{})
		return fmt.Sprint(err)
	}
	expect := func(got, want string) {
		t.Helper()
		if !strings.Contains(got, want) {
			t.Errorf("got %s, want %s", got, want)
		}
	}
	first, closeFirst := openWith(t, server, "turns", kine.Options{Turn: &kine.Turn{Epoch: 1, Held: func() bool { return !lapsed.Load() }}})
	defer closeFirst()
	expect(write(first, "/a"), "<nil>")
	lapsed.Store(true)
	expect(write(first, "/lapsed"), "has expired")
	lapsed.Store(false)
	expect(write(first, "/b"), "<nil>")

	t.Log("the database refuses a writer that still believes in its lease")
	second, closeSecond := openWith(t, server, "turns", kine.Options{Turn: &kine.Turn{Epoch: 2, Held: func() bool { return true }}})
	defer closeSecond()
	expect(write(first, "/late"), "has expired")
	expect(write(second, "/c"), "<nil>")
	expect(write(first, "/later"), "has expired")
	found, err := second.List(ctx, "/", kubernetes.ListOptions{})
	must(t, err)
	var keys []string
	for _, kv := range found.Kvs {
		keys = append(keys, string(kv.Key))
	}
	expect(fmt.Sprint(keys), "[/a /b /c]")
	_, err = kine.Open(ctx, server, kine.Options{
		Database: postgres.Database{Name: "turns", Connections: 1}, Turn: &kine.Turn{Epoch: 1}, Log: slog.New(slog.DiscardHandler),
	})
	expect(fmt.Sprint(err), "another writer")
}

// Two stores raise one counter by compare-and-swap, and a third watches.
func TestManyWriters(t *testing.T) {
	t.Parallel()
	const key, raises = "/counter", 100
	server, ctx := pgtest.Start(t, pgtest.Options(t)), t.Context()
	var stores []*kubernetes.Client
	for range 3 {
		store, closeStore := openWith(t, server, "many", kine.Options{ManyWriters: true})
		defer closeStore()
		stores = append(stores, store)
	}
	first, err := stores[0].OptimisticPut(ctx, key, []byte("0 by nobody"), 0, kubernetes.PutOptions{})
	must(t, err)
	events := stores[2].Watch(ctx, key, clientv3.WithRev(first.Revision+1))
	countOf := func(value []byte) int {
		count, _ := strconv.Atoi(strings.Fields(string(value))[0])
		return count
	}
	var writers errgroup.Group
	for i, store := range stores[:2] {
		writers.Go(func() error {
			for left := raises; left > 0; {
				now, err := store.Get(ctx, key, kubernetes.GetOptions{})
				if err != nil {
					return err
				}
				put, err := store.OptimisticPut(ctx, key, fmt.Append(nil, countOf(now.KV.Value)+1, " by ", i), now.KV.ModRevision, kubernetes.PutOptions{GetOnFailure: true})
				if err != nil {
					return err
				}
				if put.Succeeded {
					left--
					if other, err := stores[1-i].Get(ctx, key, kubernetes.GetOptions{}); err != nil || other.KV.ModRevision < put.Revision {
						return fmt.Errorf("after revision %d the other store reads %v: %w", put.Revision, other.KV, err)
					}
				}
			}
			return nil
		})
	}
	must(t, writers.Wait())
	for want := 1; want <= 2*raises; {
		batch := <-events
		must(t, batch.Err())
		for _, event := range batch.Events {
			if got := countOf(event.Kv.Value); got != want {
				t.Fatalf("the watch gives %d, want %d", got, want)
			}
			want++
		}
	}
}
