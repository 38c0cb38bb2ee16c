//go:build linux

// Package kine serves the etcd API from a PostgreSQL database, in process, through kine's server.
//
// The table has kine's format, but the backend behind the server is Berth's own. Berth is a table's only
// writer, so revisions are handed out in memory, concurrent writes share a commit, and watches are fed after
// that commit without polling; sharing.go has the exception.
// Kine's SQL backend also ends the process when a compaction fails, which a
// daemon with many tenants cannot allow.
package kine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/k3s-io/kine/pkg/server"
	"github.com/k3s-io/kine/pkg/ttl"
	"google.golang.org/grpc"
	"google.golang.org/grpc/keepalive"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/berth/berth/components/fairshare"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/internal/accept"
	"github.com/berth/berth/internal/sleep"
)

const (
	// etcdVersion tells the apiserver that watches report their progress on request.
	etcdVersion = "3.6.11"
	// progressInterval is how often a quiet watch is told the revision unasked. An apiserver has some 65 watches, and each report wakes
	// both ends. It pings a connection that has been quiet for 30 seconds, so a longer interval would save little.
	progressInterval = 20 * time.Second
	// maxRequest is etcd's own limit of 1.5 MiB, with room for the envelope.
	maxRequest = 2 << 20
)

// Options describe a store.
type Options struct {
	Database postgres.Database
	// Socket is the path of the unix socket, which only User can open.
	Socket string
	User   int
	// Turn is set for a table that passes from one appliance to another, and ManyWriters for one that several write at once.
	Turn        *Turn
	ManyWriters bool
	// Watermark, if set, is a file in which the store keeps its newest revision, to notice rows that were lost while it was closed.
	Watermark string
	// ProgressInterval, if set, replaces progressInterval.
	ProgressInterval time.Duration
	// Account, if set, is charged for the store's work.
	Account *fairshare.Account
	// Changed, if set, is called when the store's Health changes, when a compaction is late, and when that has ended.
	Changed func()
	Log     *slog.Logger
}

// Store is one running etcd API.
type Store struct {
	backend *backend
	grpc    *grpc.Server
	cancel  context.CancelFunc
	workers sync.WaitGroup
}

// followIndexes returns settings for the planner. Every query is written for one index, which streams the rows where a sort would
// copy them all, and a young table has no statistics that would say so.
func followIndexes() map[string]string {
	return map[string]string{"enable_seqscan": "off", "enable_bitmapscan": "off", "enable_sort": "off", "jit": "off"}
}

// Open serves a database on a unix socket until Close.
func Open(ctx context.Context, on *postgres.Server, options Options) (*Store, error) {
	options.Database.Settings = followIndexes()
	options.Database.Settings["plan_cache_mode"] = "force_generic_plan"
	options.Database.Shared = options.Turn != nil || options.ManyWriters
	pool, err := on.Open(ctx, options.Database)
	if err != nil {
		return nil, err
	}
	b := newBackend(pool, options)
	if err := b.Start(ctx); err != nil {
		pool.Close()
		return nil, err
	}
	listener, err := accept.ListenUnix(options.Socket, options.User)
	if err != nil {
		pool.Close()
		return nil, fmt.Errorf("open the store's socket: %w", err)
	}

	s := &Store{backend: b, grpc: grpc.NewServer(
		grpc.MaxRecvMsgSize(maxRequest),
		// Fixed windows spare a ping for each request. An apiserver has a connection for each resource, so buffers are small.
		grpc.StaticStreamWindowSize(maxRequest), grpc.StaticConnWindowSize(2*maxRequest),
		grpc.ReadBufferSize(4<<10), grpc.NumStreamWorkers(8),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 5 * time.Second, PermitWithoutStream: true}),
		grpc.ChainUnaryInterceptor(guard{options.Log}.unary, chargeTo(options.Account), b.boundLists),
		grpc.StreamInterceptor(guard{options.Log}.stream),
	)}
	server.New(b, "unix", cmp.Or(options.ProgressInterval, progressInterval), etcdVersion).Register(s.grpc)
	ctx, s.cancel = context.WithCancel(context.WithoutCancel(ctx))
	s.workers.Go(func() { b.write(ctx) })
	s.workers.Go(func() {
		// The library gives up when a compaction overtakes its watch.
		wait.UntilWithContext(ctx, func(ctx context.Context) { ttl.Run(ctx, b) }, time.Second)
	})
	s.workers.Go(func() {
		// The pause leaves the store to an apiserver that starts.
		if !sleep.For(ctx, firstQuiet) {
			return
		}
		if err := b.dropOldEvents(ctx); err != nil && ctx.Err() == nil {
			options.Log.Warn("cannot delete expired Events; they will expire again later", "err", err)
		}
	})
	s.workers.Go(func() { (&tidier{backend: b}).run(ctx) })
	if options.Watermark != "" {
		s.workers.Go(func() {
			if err := b.watermark.follow(ctx, b.history, b.stopped); err != nil {
				options.Log.Warn("cannot write the store's revision to its file", "err", err)
			}
		})
	}
	if options.ManyWriters {
		s.workers.Go(func() { b.keepFollowing(ctx) })
	}
	s.workers.Go(func() {
		if err := s.grpc.Serve(listener); err != nil && !errors.Is(err, grpc.ErrServerStopped) {
			options.Log.Error("the store stopped serving", "err", err)
		}
	})
	return s, nil
}

// Revision returns the revision of the last committed write.
func (s *Store) Revision() int64 {
	revision, _ := s.backend.history.revisions()
	return revision
}

// Erase deletes a key if it exists. It needs no apiserver, and one that is running sees it as any other deletion.
func (s *Store) Erase(ctx context.Context, key string) error {
	if _, _, _, err := s.backend.Delete(ctx, key, 0); err != nil {
		return fmt.Errorf("erase %s: %w", key, err)
	}
	return nil
}

// Close stops serving and ends the store's connections.
func (s *Store) Close() {
	s.grpc.Stop()
	s.cancel()
	s.workers.Wait()
	s.backend.table.pool.Close()
}
