//go:build linux

package gateway

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

const lenderNamespace = "local--requester"

func applyGateway(h *rig.Host, name, spec string) {
	h.T.Helper()
	admin(h, "apply", "-n", lenderNamespace, "-f", h.File(fmt.Sprintf("---\n{apiVersion: socialweb.computer/v1alpha1, kind: Gateway, metadata: {name: %s}, spec: {%s}}", name, spec)))
}

// The guest of this test never boots. One that does joins a cluster of this profile in tests/nodes.
func TestRequesterProfile(t *testing.T) {
	h := rig.NewHost(t).WithBlankImage()
	h.Serve("")
	const lender = "profile: requester, requesterRef: {kind: MarketRequester, name: requester}, "
	applyGateway(h, "nodes", lender)
	awaitGateway(h, lenderNamespace, "nodes", api.GatewayProvisioning, "does not exist")

	faults := map[string]string{
		"profile: prod, requesterRef: {name: requester}":                          "under the profile prod",
		"profile: requester":                                                      "needs a requesterRef",
		"profile: requester, requesterRef: {kind: MarketRequester}":               "has no name",
		"profile: requester, requesterRef: {kind: MarketBidder, name: requester}": "only a MarketRequester",
		"profile: requester, requesterRef: {namespace: default, name: requester}": "outside the namespace",
		lender + "options: {downloads-dir: /nowhere}":                             "both x86_64 and aarch64",
		lender + "overrides: {clusters: {sleepAfter: soon}}":                      "overrides.clusters",
	}
	for spec, want := range faults {
		applyGateway(h, "bad", spec)
		awaitGateway(h, lenderNamespace, "bad", api.GatewayFailed, want)
	}
	admin(h, "delete", "gateway", "bad", "-n", lenderNamespace, "--timeout=4m")

	h.Berth("market", "up", "--wait")
	status := awaitGateway(h, lenderNamespace, "nodes", api.GatewayReady, "")
	did := admin(h, "get", "marketrequester", "requester", "-n", lenderNamespace, "-o", "jsonpath={.status.did}")
	authority, err := os.ReadFile(filepath.Join(h.State, "control-ca.crt"))
	rig.Check(t, err)
	local := strings.Replace(status.Endpoint, "https://localhost", "127.0.0.1", 1)
	for path, want := range map[string]int{"/xrpc/" + nsid("listClusters"): http.StatusUnauthorized, "/": http.StatusNotFound, "/session": http.StatusNotFound} {
		if got, body, err := h.Get(local, string(authority), status.Endpoint+path); got != want || status.DID != did {
			t.Errorf("%s of %s answers %d %s, %v; want %d, of %s", path, status.DID, got, body, err, want, did)
		}
	}

	applyGateway(h, "nodes", lender+"suspend: true, options: {node-policy: open}")
	awaitGateway(h, lenderNamespace, "nodes", api.GatewaySuspended, "")
	admin(h, "create", "-f", h.File(fmt.Sprintf("---\n{apiVersion: socialweb.computer/v1alpha1, kind: Cluster, metadata: {name: work, namespace: %s},"+
		" spec: {account: %q, nodes: {min: 2}}}", api.Namespace(did), did)))
	awaitText(h, "suspended", "cluster", "get", "work", "--owner", did)

	applyGateway(h, "nodes", lender+"options: {node-policy: open}, quota: {contractsPerRequester: 1}")
	awaitText(h, "Provisioning", "cluster", "get", "work", "--owner", did)
	awaitText(h, "at most 1 VMs", "cluster", "get", "work", "--owner", did)
	var contracts api.ComputeContractList
	rig.Check(t, json.Unmarshal([]byte(h.Berth("vm", "list", "-o", "json")), &contracts))
	if c := contracts.Items; len(c) != 1 || c[0].Spec.Policy != "open" || !strings.HasPrefix(c[0].Status.Contract.Accept.URI+c[0].Status.Contract.RFP.URI, "at://"+did+"/") {
		t.Errorf("the contracts are %+v", c)
	}

	// A finalizer of the test's shows that the gateway waits for its cluster.
	hold := func(patch string) {
		admin(h, "patch", "cluster", "work", "-n", api.Namespace(did), "--type=json", "-p", patch)
	}
	hold(`[{"op": "add", "path": "/metadata/finalizers/0", "value": "berth.test/hold"}]`)
	admin(h, "delete", "gateway", "nodes", "-n", lenderNamespace, "--wait=false")
	awaitGateway(h, lenderNamespace, "nodes", api.GatewayDeleting, "clusters to go, with 1 left: work")
	h.AwaitMarket(rig.Market.Idle)
	hold(`[{"op": "remove", "path": "/metadata/finalizers/0"}]`)
	admin(h, "wait", "--for=delete", "gateway/nodes", "-n", lenderNamespace, "--timeout=4m")
	if left := admin(h, "get", "clusters,computecontracts", "-A", "-o", "name"); left != "" {
		t.Errorf("these are left:\n%s", left)
	}
	if got := admin(h, "get", "marketrequester", "requester", "-n", lenderNamespace, "-o", "jsonpath={.status.phase} {.metadata.generation}"); got != "Ready 1" {
		t.Errorf("the requester's phase and generation are %s", got)
	}

	// The local market's own gateway restores a part that goes missing.
	requester := []string{"marketrequester", "gateway", "-n", "local--gateway"}
	admin(h, append([]string{"delete", "--timeout=4m"}, requester...)...)
	admin(h, append([]string{"wait", "--for=create", "--timeout=4m"}, requester...)...)
	if own := awaitGateway(h, "local--gateway", "gateway", api.GatewayReady, ""); !strings.HasPrefix(own.DID, "did:plc:") || len(own.Usage) != 7 {
		t.Errorf("the local market's gateway is %+v", own)
	}
}

// awaitText repeats a command of Berth's until it prints some words.
func awaitText(h *rig.Host, words string, args ...string) {
	h.T.Helper()
	rig.Eventually(h.T, func() error {
		if got := h.Berth(args...); !strings.Contains(got, words) {
			return fmt.Errorf("%v lacks %q:\n%s", args, words, got)
		}
		return nil
	})
}
