//go:build linux

package market

import (
	"encoding/json"
	"errors"
	"strings"
	"testing"

	"github.com/bluesky-social/indigo/atproto/atcrypto"

	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/tests/internal/rig"
)

func TestVerifyRecord(t *testing.T) {
	t.Parallel()
	const repo = "did:web:ann.example.org"
	h := rig.NewHost(t)
	key, err := atcrypto.GeneratePrivateKeyP256()
	rig.Check(t, err)
	record, err := atproto.NewValue(market.FreeNSID, market.Price{Reason: "free"})
	rig.Check(t, err)
	rig.Check(t, atproto.Sign(record, key, repo, ""))
	encoded, err := json.MarshalIndent(record, "", " ")
	rig.Check(t, err)
	text := string(encoded)
	for _, saved := range []string{text, "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n"), "\xff\xfe" + strings.Join(strings.Split(text, ""), "\x00") + "\x00", `{"value":` + text + `}`} {
		if got := h.Berth("market", "verify-record", h.File(saved), "--repo", repo); !strings.Contains(got, "key binding was not checked") {
			t.Errorf("got %s", got)
		}
	}
	for bad, words := range map[string]string{
		strings.Replace(text, `"cost": 0`, `"cost": 1`, 1): "changed after it was signed", "{}": "no signature", "[]": "not a JSON object", text[:40]: "unexpected end",
		strings.Repeat(`{"a":`, 50) + "1" + strings.Repeat("}", 50): "nested", strings.Repeat(" ", atproto.MaxBody+1): "larger than",
	} {
		h.Fails(h.Command(rig.Binary(), "market", "verify-record", h.File(bad), "--repo", repo), words)
	}
	h.Fails(h.Command(rig.Binary(), "market", "verify-record", h.File(text), "--repo", "did:web:ben.example.org"), "another repo")
}

func TestARequesterWithNoBidder(t *testing.T) {
	t.Parallel()
	h := rig.NewHost(t)
	d := h.Serve("")
	fails := func(words string, args ...string) {
		t.Helper()
		h.Fails(h.Command(rig.Binary(), args...), words)
	}
	fails("berth market up", "vm", "rent")
	h.Output(h.Command(rig.Program("kubectl"), "--kubeconfig", h.State+"/admin.kubeconfig", "create", "-f", h.File(
		`{apiVersion: socialweb.computer/v1alpha1, kind: MarketNetwork, metadata: {name: local}, spec: {apps: [{name: buyer, kind: MarketRequester}]}}`)))
	h.AwaitMarket(rig.Market.Ready)

	fails("not a VM's name", "vm", "rent", "../x")
	fails("not a size", "vm", "rent", "--memory", "1.5G")
	fails("not a public key", "vm", "rent", "--ssh-key", h.File("-----BEGIN OPENSSH PRIVATE KEY-----\n"))
	fails("absolute path", "vm", "rent", "--secret", "/etc/../x="+h.File("x"))
	fails("must be #cloud-config", "vm", "rent", "script", "--user-data", h.File("#!/bin/sh\n"))
	fails("no bidder was found", "vm", "rent", "alone", "--bid-timeout", "2s", "--secret", "/x="+h.File("x"))
	fails("there is a VM alone already", "vm", "rent", "alone")
	fails("not Held", "vm", "ssh", "alone")
	fails("there is no VM", "vm", "release", "never")
	fails("berth market status", "market", "logs", "../x")
	h.Berth("vm", "release", "alone")

	h.Output(h.Command(rig.Program("kubectl"), "--kubeconfig", h.State+"/admin.kubeconfig", "create", "-f", h.File(
		`{apiVersion: socialweb.computer/v1alpha1, kind: ComputeContract, metadata: {name: brief, namespace: local--buyer}, spec: {requester: buyer, release: true, ttlSecondsAfterFinished: 1}}`)))
	rig.Eventually(t, func() error {
		if list := h.Berth("vm", "list"); strings.Contains(list, "brief") {
			return errors.New("a contract outlives its time to live:\n" + list)
		}
		return nil
	})

	const friend = "did:plc:aaaaaaaaaaaaaaaaaaaaaaaa"
	fails("not a DID", "market", "trust", "add", "did:x")
	fails("no such bidder or requester", "market", "trust", "add", friend, "--app", "other")
	h.Berth("market", "trust", "add", friend)
	listed := h.Berth("market", "trust", "list")
	h.Berth("market", "trust", "remove", friend)
	if !strings.Contains(listed, friend) || strings.Contains(h.Berth("market", "trust", "list"), friend) {
		t.Errorf("the vouch was not listed, or still is:\n%s", listed)
	}

	h.Berth("vm", "rent", "open", "--wait=false", "--secret", "/x="+h.File("x"))
	h.Berth("market", "down", "--wait")
	if left := d.Count("berth_"+d.Status.Appliance, `SELECT count(*) FROM secrets WHERE path LIKE 'contracts/%'`); left > 0 || strings.Contains(h.Berth("vm", "list"), "open") {
		t.Errorf("a contract is left, or %d of their secrets", left)
	}
}
