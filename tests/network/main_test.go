//go:build linux

// Package network drives local markets, links and public endpoints through the built binary.
package network

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

func TestMain(m *testing.M) {
	playRole()
	rig.Main(m)
}

func kubectl(h *rig.Host, args ...string) rig.Result {
	return h.Run(h.Command(rig.Program("kubectl"), append([]string{"--kubeconfig", filepath.Join(h.State, "admin.kubeconfig")}, args...)...))
}

func mustKubectl(h *rig.Host, args ...string) string {
	h.T.Helper()
	result := kubectl(h, args...)
	if result.Code != 0 {
		h.T.Fatalf("kubectl %v: %s", args, result.Stderr)
	}
	return result.Stdout
}

func manifest(h *rig.Host, name, spec string) string {
	return h.File(fmt.Sprintf("{apiVersion: socialweb.computer/v1alpha1, kind: MarketNetwork, metadata: {name: %s}, spec: %s}", name, spec))
}

func patch(h *rig.Host, name, spec string) {
	h.T.Helper()
	mustKubectl(h, "patch", "marketnetwork", name, "--type=merge", "-p", `{"spec":`+spec+`}`)
}

// await returns a market's status once it is about the newest spec, has a phase and has some words in its message.
func await(h *rig.Host, name string, phase api.NetworkPhase, words string) api.MarketNetworkStatus {
	h.T.Helper()
	var network api.MarketNetwork
	rig.Eventually(h.T, func() error {
		network = api.MarketNetwork{}
		rig.Check(h.T, json.Unmarshal([]byte(mustKubectl(h, "get", "marketnetwork", name, "-o", "json")), &network))
		if s := network.Status; s.ObservedGeneration != network.Generation || s.Phase != phase || !strings.Contains(s.Message, words) {
			return fmt.Errorf("market %s is %s (%s), want %s (%s)", name, s.Phase, s.Message, phase, words)
		}
		return nil
	})
	return network.Status
}
