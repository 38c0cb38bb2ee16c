//go:build linux

package kine

import (
	"fmt"
	"log/slog"
	"strings"
	"testing"

	"github.com/berth/berth/components/postgres/pgtest"
)

func TestSharedCommits(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	b := newBackend(pgtest.Open(t, pgtest.Start(t, pgtest.Options(t)), "commits"), Options{Log: slog.New(slog.DiscardHandler)})
	if err := b.Start(ctx); err != nil {
		t.Fatal(err)
	}
	creations := func(keys ...string) (batch []*change) {
		for _, key := range keys {
			batch = append(batch, &change{kind: create, key: key, value: []byte("x"), done: make(chan outcome, 1)})
		}
		return batch
	}
	// unanswered commits as the writer would, but the writer does not hear of it.
	unanswered := func(keys ...string) {
		revision, _ := b.history.revisions()
		rows, _ := plan(creations(keys...), nil, revision, b.limits())
		if err := b.table.insert(ctx, rows, false); err != nil {
			t.Fatal(err)
		}
	}
	for _, step := range []struct {
		name           string
		before, batch  []string
		answers, watch string
	}{
		{"a write that the database refuses fails alone", nil, []string{"/a", "/not\xfftext", "/b", "/a"}, "2 failed 3 exists", "/a@2 /b@3"},
		{"a commit whose answer was lost is not repeated", []string{"/c", "/d"}, []string{"/c", "/d"}, "4 5", "/c@4 /d@5"},
		{"a dead daemon's last commit comes first", []string{"/e", "/f"}, []string{"/g", "/f"}, "8 exists", "/e@6 /f@7 /g@8"},
	} {
		seen, _ := b.history.revisions()
		if step.before != nil {
			unanswered(step.before...)
		}
		batch := creations(step.batch...)
		b.settle(ctx, batch)
		var answers, events []string
		for _, c := range batch {
			switch done := <-c.done; {
			case done.err != nil:
				answers = append(answers, "failed")
			case done.applied:
				answers = append(answers, fmt.Sprint(done.revision))
			default:
				answers = append(answers, "exists")
			}
		}
		published, _, _ := b.history.since(seen)
		for _, event := range published.Events {
			events = append(events, fmt.Sprint(event.KV.Key, "@", event.KV.ModRevision))
		}
		if strings.Join(answers, " ") != step.answers || strings.Join(events, " ") != step.watch {
			t.Errorf("%s: the answers are %v and the events %v, want %s and %s", step.name, answers, events, step.answers, step.watch)
		}
	}
}
