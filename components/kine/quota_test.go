//go:build linux

package kine

import (
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"path/filepath"
	"testing"

	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/postgres/pgtest"
)

func TestSizeFollowsTheWritesAndStopsAtTheLimit(t *testing.T) {
	ctx := t.Context()
	s, err := Open(ctx, pgtest.Start(t, pgtest.Options(t)), Options{
		Database: postgres.Database{Name: "quota", Create: true, Connections: 2}, Socket: filepath.Join(t.TempDir(), "s"), Log: slog.New(slog.DiscardHandler),
	})
	if err != nil {
		t.Fatal(err)
	}
	defer s.Close()
	measure := func() func() int64 {
		size, err := s.Measure(ctx)
		if err != nil {
			t.Fatal(err)
		}
		return size
	}
	revisions := map[string]int64{}
	write := func(kind changeKind, key string, size int) error {
		done := s.backend.submit(ctx, change{kind: kind, key: key, value: make([]byte, size), expected: revisions[key]})
		if done.applied {
			revisions[key] = done.revision
		}
		return done.err
	}

	size, random := measure(), rand.New(rand.NewPCG(1, 2))
	for range 200 {
		kind, length := changeKind(random.IntN(3)), random.IntN(5000)
		if err := write(kind, fmt.Sprint("/registry/k", random.IntN(8)), length); err != nil {
			t.Fatal(err)
		}
	}
	if followed, counted := size(), measure()(); followed != counted || counted == 0 {
		t.Fatalf("the size was followed to %d, and is %d", followed, counted)
	}

	limit := size() + 10_000
	s.Limit(func() int64 { return limit - size() })
	for i, step := range []struct {
		kind changeKind
		key  string
		size int
		want error
	}{
		{create, "/registry/a", 10_001, errFull}, {create, "/registry/a", 10_000, nil}, {create, "/registry/b", 1, errFull},
		{update, "/registry/a", 10_100, nil}, {update, "/registry/a", 20_000, errFull}, {create, "/registry/leases/node", 300, nil},
		{remove, "/registry/a", 0, nil}, {create, "/registry/b", 9_000, nil},
	} {
		if err := write(step.kind, step.key, step.size); !errors.Is(err, step.want) {
			t.Errorf("step %d gives %v, want %v", i, err, step.want)
		}
	}
}
