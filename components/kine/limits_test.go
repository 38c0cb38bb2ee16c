//go:build linux

package kine

import (
	"crypto/rand"
	"fmt"
	"log/slog"
	"math"
	random "math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/postgres/pgtest"
)

// A limited is a store that a test writes to without an apiserver.
type limited struct {
	*Store
	t         *testing.T
	socket    string
	revisions map[string]int64
}

func openLimited(t *testing.T, on *postgres.Server) *limited {
	// A socket's path must be short, and one with the test's name in it is not.
	dir, err := os.MkdirTemp("", "kine")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { os.RemoveAll(dir) })
	socket := filepath.Join(dir, "s")
	s, err := Open(t.Context(), on, Options{
		Database: postgres.Database{Name: rand.Text(), Create: true, Connections: 2}, Socket: socket, Log: slog.New(slog.DiscardHandler),
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(s.Close)
	return &limited{s, t, socket, map[string]int64{}}
}

func (s *limited) client() *clientv3.Client {
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{"unix://" + s.socket}, Logger: zap.NewNop()})
	if err != nil {
		s.t.Fatal(err)
	}
	s.t.Cleanup(func() { _ = client.Close() })
	return client
}

type step struct {
	kind    changeKind
	key     string
	size    int
	refusal string
}

func (s *limited) take(steps ...step) {
	s.t.Helper()
	for _, step := range steps {
		value := make([]byte, step.size)
		rand.Read(value)
		done := s.backend.submit(s.t.Context(), change{kind: step.kind, key: step.key, value: value, expected: s.revisions[step.key]})
		if done.applied {
			s.revisions[step.key] = done.revision
		}
		if (done.err == nil) != (step.refusal == "") || !strings.Contains(fmt.Sprint(done.err), step.refusal) {
			s.t.Errorf("%+v gives %v", step, done.err)
		}
	}
}

// These share one server, whose start takes longer than they do.
func TestLimits(t *testing.T) {
	t.Parallel()
	on := pgtest.Start(t, pgtest.Options(t))
	for name, test := range map[string]func(*testing.T, *postgres.Server){
		"SizeFollowsTheWritesAndStopsAtTheLimit":  testSizeFollowsTheWritesAndStopsAtTheLimit,
		"EssentialKeysUseTheOverdraft":            testEssentialKeysUseTheOverdraft,
		"RateRefusesAllButDeletionsAndHeartbeats": testRateRefusesAllButDeletionsAndHeartbeats,
		"TheBoundOnAWholeListCanBeLowered":        testTheBoundOnAWholeListCanBeLowered,
		"LargeListsComeInPages":                   testLargeListsComeInPages,
	} {
		t.Run(name, func(t *testing.T) { test(t, on) })
	}
}

func testSizeFollowsTheWritesAndStopsAtTheLimit(t *testing.T, on *postgres.Server) {
	s, dice := openLimited(t, on), random.New(random.NewPCG(1, 2))
	for range 200 {
		s.take(step{kind: changeKind(dice.IntN(3)), key: fmt.Sprint("/registry/k", dice.IntN(8)), size: dice.IntN(5000)})
	}
	if counted, dead, err := s.backend.table.sizes(t.Context(), s.Revision()); s.Usage().Objects != counted || counted == 0 || dead < counted {
		t.Fatalf("the size was followed to %d, and is %d beside %d of history: %v", s.Usage().Objects, counted, dead, err)
	}
	limit := s.Usage().Objects + 10_000
	s.Limit(func() Limits { return Limits{Room: limit - s.Usage().Objects, Full: "full"} })
	s.take([]step{
		{create, "/registry/a", 10_001, "full"}, {create, "/registry/a", 10_000, ""}, {create, "/registry/b", 1, "full"},
		{update, "/registry/a", 10_100, ""}, {update, "/registry/a", 20_000, "full"}, {create, "/registry/leases/node", 300, ""},
		{remove, "/registry/a", 0, ""}, {create, "/registry/b", 9_000, ""},
	}...)
}

func testEssentialKeysUseTheOverdraft(t *testing.T, on *postgres.Server) {
	s, limit := openLimited(t, on), int64(0)
	s.Limit(func() Limits {
		return Limits{Room: limit - s.Usage().Objects, Full: "full", Essential: func(key string) bool { return key == "/registry/role" }}
	})
	s.take(step{create, "/registry/a", 100, "full"}, step{create, "/registry/role", 50_000, ""})
	if s.Overdrawn() {
		t.Error("a store that is 50 kB over is overdrawn")
	}
	limit = -overdraft
	if s.take(step{update, "/registry/role", 60_000, "full"}); !s.Overdrawn() {
		t.Error("a store that is 16 MiB over is not overdrawn")
	}
}

func testRateRefusesAllButDeletionsAndHeartbeats(t *testing.T, on *postgres.Server) {
	s := openLimited(t, on)
	s.take(step{create, "/registry/leases/node", 400, ""})
	s.Limit(func() Limits { return Limits{Room: math.MaxInt32, Rate: 1, Hurried: "hurried"} })
	s.take([]step{
		{create, "/registry/a", maxRequest, ""}, {create, "/registry/b", 500, "hurried"}, {create, "/registry/leases/new", 500, "hurried"},
		{update, "/registry/leases/node", 5000, "hurried"}, {update, "/registry/leases/node", 500, ""}, {remove, "/registry/a", 0, ""},
	}...)
}

// This runs alone, since the library has one logger for the whole process.
func TestARefusedWriteIsNotLogged(t *testing.T) {
	var logged strings.Builder
	RouteLogs(slog.New(slog.NewTextHandler(&logged, &slog.HandlerOptions{Level: slog.LevelDebug})))
	s := openLimited(t, pgtest.Start(t, pgtest.Options(t)))
	s.Limit(func() Limits { return Limits{Full: "full"} })
	const key = "/registry/a"
	_, err := s.client().Txn(t.Context()).If(clientv3.Compare(clientv3.ModRevision(key), "=", 0)).Then(clientv3.OpPut(key, "private")).Commit()
	if !strings.Contains(fmt.Sprint(err), "full") || logged.Len() > 0 {
		t.Errorf("the write gives %v, and the log has %q", err, &logged)
	}
}

func testTheBoundOnAWholeListCanBeLowered(t *testing.T, on *postgres.Server) {
	s, ctx := openLimited(t, on), t.Context()
	s.take(step{create, "/large/a", 1 << 20, ""}, step{create, "/large/b", 1 << 20, ""})
	s.Limit(func() Limits { return Limits{MaxListed: 1 << 20} })
	_, errWhole := s.client().Get(ctx, "/large/", clientv3.WithPrefix())
	_, errPage := s.client().Get(ctx, "/large/", clientv3.WithPrefix(), clientv3.WithLimit(2))
	if !strings.Contains(fmt.Sprint(errWhole), "the limit for one response is 1 MiB") || errPage != nil {
		t.Errorf("the whole list gives %v, and a page %v", errWhole, errPage)
	}
}

func testLargeListsComeInPages(t *testing.T, on *postgres.Server) {
	const count = maxListed>>20 + 1
	s, ctx := openLimited(t, on), t.Context()
	for i := range count {
		s.take(step{kind: create, key: fmt.Sprintf("/large/%02d", i), size: 1 << 20})
	}
	client := s.client()
	page, err := client.Get(ctx, "/large/", clientv3.WithPrefix(), clientv3.WithLimit(500))
	if err != nil || len(page.Kvs) != maxPage>>20 || !page.More || page.Count != count {
		t.Errorf("a page fails, or has not 8 keys of all: %v", err)
	}
	if _, err := client.Get(ctx, "/large/", clientv3.WithPrefix()); !strings.Contains(fmt.Sprint(err), "--chunk-size") {
		t.Errorf("all at once give %v", err)
	}
	streamed, stream := 0, s.backend.ListStream(ctx, "/large/", "/large0", 0, 0, false)
	for range stream.KVc {
		streamed++
	}
	if err := <-stream.Errorc; err != nil || streamed != count {
		t.Errorf("a stream gives %d keys and %v", streamed, err)
	}
	if behind, err := s.backend.catchUp(ctx, 1, s.Revision()); err != nil || len(behind.Events) != 1 || behind.CurrentRev != 2 {
		t.Errorf("a watch that is behind gets %d events up to revision %d: %v", len(behind.Events), behind.CurrentRev, err)
	}
}
