//go:build linux

package records

import (
	"errors"
	"testing"
	"time"

	"github.com/berth/berth/components/postgres/pgtest"
)

func TestTokensInTablesOfTheFirstFormat(t *testing.T) {
	ctx, db := t.Context(), pgtest.Open(t, pgtest.Start(t, pgtest.Options(t)), "tokens")
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	must(db.Migrate(ctx, "records", schema))
	must((&Records{db: db}).Deny(ctx, "did:web:gone.test"))
	r, err := Open(ctx, db)
	must(err)
	if denied, err := r.Denied(ctx, "did:web:gone.test"); !denied {
		t.Fatalf("a deny was lost in the migration: %v", err)
	}

	add := func(kind TokenKind, lifetime time.Duration) (string, error) {
		return r.AddToken(ctx, &Token{Kind: kind, Gateway: "g", Account: "ann"}, lifetime)
	}
	valid := func(gateway, secret string) bool {
		_, err := r.Token(ctx, gateway, secret)
		if !errors.Is(err, ErrNoToken) {
			must(err)
		}
		return err == nil
	}
	expired, _ := add(CIToken, -time.Minute)
	if valid("g", expired) {
		t.Error("a token counts after its end")
	}
	session, _ := add(BrowserToken, time.Hour)
	job, _ := add(CIToken, time.Hour)
	link, _ := add(LinkToken, time.Hour)
	if !valid("g", session) || valid("other", session) || r.TakeLink(ctx, session) == nil || r.TakeLink(ctx, link) != nil || r.TakeLink(ctx, link) == nil {
		t.Error("a token counts at another gateway or as another kind, or a link does not work exactly once")
	}
	var newest string
	for i := range MaxTokens {
		newest, err = add(BrowserToken, time.Hour)
		must(err)
		if _, err := add(CIToken, time.Hour); errors.Is(err, ErrTooManyTokens) != (i == MaxTokens-1) {
			t.Fatalf("token %d for CI gives %v", i+2, err)
		}
	}
	if valid("g", session) || !valid("g", newest) {
		t.Error("one session too many did not end the oldest")
	}
	if must(r.DropSessions(ctx, "g", "ann")); valid("g", newest) || !valid("g", job) {
		t.Error("signing out left a session, or ended a token for CI")
	}
}
