//go:build linux

package kine_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/k3s-io/kine/pkg/drivers"
	"github.com/k3s-io/kine/pkg/drivers/pgsql"
	"github.com/k3s-io/kine/pkg/server"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/kubernetes"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/postgres/pgtest"
)

// openStock serves a database with kine's own backend, as the role that Berth would use.
func openStock(t *testing.T, on *postgres.Server, name string) (*kubernetes.Client, func()) {
	t.Helper()
	pool, err := on.Open(t.Context(), postgres.Database{Name: name, Create: true, Connections: 1})
	must(t, err)
	login := pool.Config().ConnConfig
	pool.Close()
	ctx, cancel := context.WithCancel(t.Context())
	var workers sync.WaitGroup
	_, backend, err := pgsql.New(ctx, &workers, &drivers.Config{
		DataSourceName: fmt.Sprintf("%s:%s@/%s?host=%s", name, login.Password, name, login.Host),
		PollInterval:   time.Second, PollBatchSize: 500, CompactBatchSize: 1000, CompactTimeout: time.Minute,
	})
	must(t, err)
	must(t, backend.Start(ctx))
	dir, err := os.MkdirTemp("", "kine")
	must(t, err)
	listener, err := net.Listen("unix", filepath.Join(dir, "socket"))
	must(t, err)
	serving := grpc.NewServer()
	server.New(backend, "unix", time.Second, "3.6.11").Register(serving)
	workers.Go(func() { _ = serving.Serve(listener) }) // it ends with Stop
	client, err := kubernetes.New(clientv3.Config{Endpoints: []string{"unix://" + listener.Addr().String()}, Logger: zap.NewNop()})
	must(t, err)
	return client, func() {
		client.Close()
		serving.Stop()
		cancel()
		workers.Wait()
		os.RemoveAll(dir)
	}
}

// The two take turns on one table, whichever has made it. Each goes on from the other's keys, and replays the other's events.
func TestStockKineAndBerthOpenEachOthersTables(t *testing.T) {
	t.Parallel()
	on, ctx := pgtest.Start(t, pgtest.Options(t)), t.Context()
	openers := []func(*testing.T, *postgres.Server, string) (*kubernetes.Client, func()){open, openStock}
	for first := range openers {
		var history []string
		var start int64
		for turn := range 4 {
			client, closeStore := openers[(first+turn)%2](t, on, fmt.Sprint("table", first))
			put := func(key string, after int64) int64 {
				answer, err := client.OptimisticPut(ctx, key, fmt.Append(nil, turn), after, kubernetes.PutOptions{GetOnFailure: true})
				if must(t, err); !answer.Succeeded {
					t.Fatalf("turn %d cannot write %s after revision %d", turn, key, after)
				}
				history = append(history, fmt.Sprint("PUT ", key, " ", answer.Revision))
				return answer.Revision
			}
			if turn == 0 {
				start = put("/keys/kept", 0)
			} else {
				kept, err := client.Get(ctx, "/keys/kept", kubernetes.GetOptions{})
				if must(t, err); string(kept.KV.Value) != fmt.Sprint(turn-1) || kept.KV.CreateRevision != start {
					t.Fatalf("turn %d reads %v", turn, kept.KV)
				}
				put("/keys/kept", kept.KV.ModRevision)
			}
			gone, err := client.OptimisticDelete(ctx, "/keys/brief", put("/keys/brief", 0), kubernetes.DeleteOptions{GetOnFailure: true})
			must(t, err)
			history = append(history, fmt.Sprint("DELETE /keys/brief ", gone.Revision))

			listed, err := client.List(ctx, "/keys/", kubernetes.ListOptions{})
			if must(t, err); len(listed.Kvs) != 1 {
				t.Errorf("turn %d lists %v", turn, listed.Kvs)
			}
			must(t, replay(ctx, client, start, history))
			closeStore()
		}
	}
}

func replay(ctx context.Context, client *kubernetes.Client, from int64, want []string) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	for batch := range client.Watch(ctx, "/keys/", clientv3.WithPrefix(), clientv3.WithRev(from)) {
		for _, event := range batch.Events {
			if got := fmt.Sprint(event.Type, " ", string(event.Kv.Key), " ", event.Kv.ModRevision); got != want[0] {
				return fmt.Errorf("the watch gives %s, want %s", got, want[0])
			}
			if want = want[1:]; len(want) == 0 {
				return nil
			}
		}
	}
	return errors.New("the watch has ended before " + want[0])
}
