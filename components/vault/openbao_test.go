//go:build linux

package vault_test

import (
	"errors"
	"log/slog"
	"testing"
	"time"

	"github.com/berth/berth/components/openbao"
	"github.com/berth/berth/components/openbao/baotest"
	"github.com/berth/berth/components/vault"
	"github.com/berth/berth/netns"
)

func TestOpenBao(t *testing.T) {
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

	time.Sleep(time.Until(expiry) + time.Second)
	if _, err := v.Get(t.Context(), "race"); err != nil {
		t.Errorf("the token was not renewed: %v", err)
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
