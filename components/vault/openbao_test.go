//go:build linux

package vault_test

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	bao "github.com/openbao/openbao/api/v2"

	"github.com/berth/berth/components/openbao"
	"github.com/berth/berth/components/openbao/baotest"
	"github.com/berth/berth/components/vault"
	"github.com/berth/berth/netns"
)

func TestOpenBao(t *testing.T) {
	t.Parallel()
	ns, err := netns.New()
	must(t, err)
	t.Cleanup(ns.Close)
	server := baotest.Start(t, ns)
	const period = 9 * time.Second
	options := openbao.Options{Address: server.Forward(), TokenFile: server.TokenFile(period), Mount: "secret", Log: slog.New(slog.DiscardHandler)}
	expiry := time.Now().Add(period)
	v, err := openbao.Open(t.Context(), options)
	must(t, err)
	suite(t, v)
	// This takes about as long as the first token would have lasted.
	testTokenAlerts(t, server, options)

	time.Sleep(time.Until(expiry) + time.Second)
	if _, err := v.Get(t.Context(), "race"); err != nil {
		t.Errorf("the token was not renewed: %v", err)
	}

	if alert := openbao.TokenAlert(v); alert != "" {
		t.Errorf("a periodic token gives %q", alert)
	}

	options.Mount = "elsewhere"
	misdirected, err := openbao.Open(t.Context(), options)
	must(t, err)
	if _, err := misdirected.Get(t.Context(), "race"); err == nil || errors.Is(err, vault.ErrNotFound) {
		t.Errorf("a mount that does not exist gives %v", err)
	}

	must(t, server.Root.Sys().Seal())
	_, errGet := v.Get(t.Context(), "race")
	for _, err := range []error{errGet, v.Check(t.Context()), v.Create(t.Context(), "new", nil), v.Delete(t.Context(), "race")} {
		if !errors.Is(err, vault.ErrSealed) {
			t.Errorf("a sealed server gives %v", err)
		}
	}
}

func testTokenAlerts(t *testing.T, server *baotest.Server, options openbao.Options) {
	_, err := server.Root.Logical().Write("auth/token/roles/periodic", map[string]any{"token_period": "1h"})
	must(t, err)
	tokens := server.Root.Auth().Token()
	for name, c := range map[string]struct {
		request    bao.TokenCreateRequest
		role, want string
	}{
		"an ordinary token":     {want: "cannot be renewed past 2"},
		"one with a short TTL":  {request: bao.TokenCreateRequest{TTL: "1h"}, want: "32 days after"},
		"an unrenewable one":    {request: bao.TokenCreateRequest{TTL: "1h", Renewable: new(false)}, want: "cannot be renewed past 2"},
		"a period with a limit": {request: bao.TokenCreateRequest{Period: "1h", ExplicitMaxTTL: "48h"}, want: "cannot be renewed past 2"},
		"a role's period":       {role: "periodic"},
	} {
		c.request.Policies = []string{"berth"}
		create := tokens.Create
		if c.role != "" {
			create = func(r *bao.TokenCreateRequest) (*bao.Secret, error) { return tokens.CreateWithRole(r, c.role) }
		}
		token, err := create(&c.request)
		must(t, err)
		// The first token is refused, so that the alert is seen to go or to change when the file is replaced.
		options.TokenFile = filepath.Join(t.TempDir(), "token")
		must(t, os.WriteFile(options.TokenFile, []byte("wrong"), 0o600))
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		v, err := openbao.Open(ctx, options)
		must(t, err)
		await := func(want string) {
			for got := openbao.TokenAlert(v); !strings.Contains(got, want) || want == "" && got != ""; got = openbao.TokenAlert(v) {
				if time.Sleep(10 * time.Millisecond); ctx.Err() != nil {
					t.Fatalf("%s gives the alert %q, want %q", name, got, want)
				}
			}
		}
		await("is not being renewed")
		must(t, os.WriteFile(options.TokenFile, []byte(token.Auth.ClientToken), 0o600))
		await(c.want)
		cancel()
	}
}
