//go:build linux

package nodes

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

func (c cluster) contracts() []api.ComputeContract {
	var list api.ComputeContractList
	rig.Check(c.T, json.Unmarshal([]byte(c.Berth("vm", "list", "-o", "json")), &list))
	return list.Items
}

func awaitNothingRented(c cluster) {
	c.T.Helper()
	c.Await(func() error {
		if left := c.admin("get", "nodeclaims,computecontracts", "-A", "-o", "name"); left != "" {
			return fmt.Errorf("these objects are left:\n%s%s", left, c.Berth("node", "list"))
		}
		return nil
	})
	c.AwaitMarket(rig.Market.Idle)
}

// awaitBooting waits for a guest that has the default time to boot.
func (c cluster) awaitBooting() {
	c.T.Helper()
	c.Await(func() error {
		if !slices.ContainsFunc(c.contracts(), func(contract api.ComputeContract) bool {
			return contract.Spec.VMReadyTimeoutSec == 600 && contract.Status.Contract.Receipt.URI != ""
		}) {
			return fmt.Errorf("no guest boots:\n%s", c.Berth("vm", "list"))
		}
		return nil
	})
	c.AwaitMarket(func(m rig.Market) bool { return len(m.Bidders[0].Status.Guests) == 1 })
}

// The bidder's guests are real, and their disk is blank, so they never boot.
func TestGuestsThatNeverBoot(t *testing.T) {
	t.Parallel()
	h := rig.NewHost(t).WithBlankImage()
	h.Serve("nodes: {bootTimeout: 3s, bidderPause: 1h}")
	c := cluster{h.Create("web")}

	t.Log("without a requester, the cluster says why pods wait")
	c.ApplyFlow(deployment("large", 1, "resources: {limits: {memory: 3Gi}}"))
	c.AwaitCondition(api.ConditionNodesProvisioned, api.ReasonNoRequester, "berth market up")
	h.Fails(h.Command(rig.Binary(), "cluster", "scale", "web", "--min-nodes", "1", "--wait"), "no requester")
	c.ApplyFlow("{apiVersion: v1, kind: Node, metadata: {name: imagined}, spec: {podCIDR: 10.42.9.0/24}}")
	c.AwaitKubectl("No resources", "get", "nodes")

	t.Log("a guest is sized for the pod")
	h.Berth("market", "up", "--wait")
	failed := c.AwaitClaim("Failed", func(claim api.NodeClaim) bool { return claim.Phase() == api.ClaimFailed })
	contract, bidder := c.contracts()[0], failed.Status.Contract.Winner
	if spec := contract.Spec; spec.Memory != "3840M" || spec.Policy != "requester-tangled-vouch" || spec.VMName != failed.Name ||
		!regexp.MustCompile(`^infra-nodes-[0-9a-f]{20}-node-[0-9a-f]{12}$`).MatchString(contract.Name) {
		t.Errorf("contract %s asks for %+v", contract.Name, spec)
	}

	t.Log("the failure costs one time-out, and the bidder sits the next round out")
	if !strings.Contains(failed.Status.Message, "did not report") || bidder == "" {
		t.Errorf("the claim failed at %q with: %s", bidder, failed.Status.Message)
	}
	c.AwaitCondition(api.ConditionNodeProvisionBackoff, "ClaimFailed", "did not report")
	h.Berth("config", "apply", h.File("nodes: {bidderPause: 1h}"))
	c.Await(func() error {
		for _, next := range c.contracts() {
			if slices.Equal(next.Spec.DenyBidderDIDs, []string{bidder}) && strings.Contains(next.Status.Message, bidder) && next.Status.Contract.Winner == "" {
				return nil
			}
		}
		return fmt.Errorf("no request leaves the bidder out:\n%s", h.Berth("vm", "list"))
	})
	h.Berth("config", "apply", h.File("nodes: {bidderPause: 1s}"))
	c.awaitBooting()
	checkPublicRecord(c, contract)
	h.Fails(h.Command(rig.Binary(), "cluster", "sleep", "web"), "nodes")

	t.Log("a stop releases the guest, and so does a deletion")
	h.Berth("cluster", "stop", "web", "--wait")
	if claims := c.Claims(); len(claims) > 0 {
		t.Errorf("a stopped cluster has claims:\n%s", h.Berth("node", "list"))
	}
	awaitNothingRented(c)
	h.Berth("cluster", "start", "web")
	c.awaitBooting()
	checkQuestions(c)
	awaitNothingRented(c)
	h.Berth("cluster", "start", "web")
	c.awaitBooting()
	c.Kubectl("delete", "pv", "data")
	c.giveVolume()
	h.Berth("cluster", "delete", "web", "--wait", "--yes")
	awaitNothingRented(c)
}

// checkPublicRecord reads what a contract published, which outlasts it.
func checkPublicRecord(c cluster, contract api.ComputeContract) {
	var network api.MarketNetwork
	rig.Check(c.T, json.Unmarshal([]byte(c.admin("get", "marketnetwork", "local", "-o", "json")), &network))
	access, requesters := network.Status.Network, c.AwaitMarket(rig.Market.Ready).Requesters
	requester := requesters[slices.IndexFunc(requesters, func(r api.MarketRequester) bool { return r.Namespace == contract.Namespace })]
	address := access.Hosts[access.IngressHost]
	_, record, err := c.Get(address, access.CABundle, fmt.Sprintf("%s/xrpc/com.atproto.repo.getRecord?repo=%s&collection=com.publicdomainrelay.temp.compute.vm&rkey=%s",
		requester.Spec.Account.PDS, requester.Status.DID, contract.Status.Round.Key))
	rig.Check(c.T, err)
	var link api.ClusterLink
	rig.Check(c.T, json.Unmarshal([]byte(c.admin("get", "clusterlink", c.Object(c.Name).Status.Instance+"-apiserver", "-o", "json")), &link))
	pin := contract.Spec.NodeJoin.NodeAgent.X8664
	if link.Status.Phase != api.LinkListening || strings.Contains(record, link.Status.Ticket) || strings.Contains(record, "BEGIN") || !strings.Contains(record, pin) {
		c.T.Errorf("with the link %+v, the public record is %s", link.Status, record)
	}

	// A machine that is no guest of Berth's runs the record's script. It gets as far as the pinned agent, which then finds no bidder.
	var vm struct {
		Value struct {
			UserData string `json:"user_data"`
		}
	}
	var userData struct{ Bootcmd [][]string }
	rig.Check(c.T, errors.Join(json.Unmarshal([]byte(record), &vm), yaml.Unmarshal([]byte(vm.Value.UserData), &userData)))
	script, origin, m := c.File(userData.Bootcmd[0][3]), userData.Bootcmd[0][4], rig.NewMachine(c.Host)
	settings := c.File(fmt.Sprintf("connect-to = %q\ncacert = %q\n", "::"+address, c.File(access.CABundle)))
	run := fmt.Sprintf("cp %s /run/.curlrc && CURL_HOME=/run sh %s %s ", settings, script, origin)
	m.Fails(m.Shell(run+strings.Repeat("0", 64)+" none"), "404")
	if address := m.Output(m.Shell("cat /run/guest-fqdn")); !strings.HasPrefix(address, "iroh://endpoint") {
		c.T.Errorf("without an agent, the guest's address is %q", address)
	}
	// It has the start of the compressed agent from an attempt that broke off.
	part := "/var/lib/berth-node/programs/" + pin + "/berth.part"
	m.Output(m.Shell(fmt.Sprintf("CURL_HOME=/run curl -fsS -H 'Accept-Encoding: gzip' --range 0-99999 --create-dirs -o %s %s/downloads/%s/berth", part, origin, pin)))
	m.Fails(m.Shell("gzip --test <"+part), "unexpected end")
	m.Fails(m.Shell(run+strings.Join(userData.Bootcmd[0][5:], " ")), "has joined no cluster")
}

func TestBadInput(t *testing.T) {
	t.Parallel()
	h := rig.NewHost(t)
	h.Serve("")
	c, m := cluster{h.Create("web", "--sleep-after", "1h")}, rig.NewMachine(h)
	for want, args := range map[string][]string{
		"0 to 32":              {"cluster", "create", "big", "--min-nodes", "33"},
		"at least --min-nodes": {"cluster", "scale", "web", "--min-nodes", "2", "--max-nodes", "1"},
		"not an archive":       {"cluster", "load-image", "web", h.File("FROM scratch\n")},
		"docker save":          {"cluster", "load-image", "web", "/no/such.tar"},
		"cluster images web":   {"cluster", "unload-image", "web", "none:1"},
		"not a node's name":    {"node", "token", "web", "--name", "../x"},
		"to a day":             {"node", "token", "web", "--ttl", "25h"},
		"node list":            {"node", "delete", "none"},
		"nodes.max":            {"config", "check", h.File("nodes: {max: 0}")},
		"both x86_64":          {"config", "check", h.File("nodes: {downloads: {agent: {x86_64: abc}}}")},
	} {
		h.Fails(h.Command(rig.Binary(), args...), want)
	}
	m.Fails(m.Shell("berth node run"), "has joined no cluster")
	m.Fails(m.Shell("echo hello | berth node join"), "no join token")

	t.Log("a token wakes its cluster, and counts only until it expires or is withdrawn")
	h.Berth("cluster", "sleep", "web")
	late, withdrawn := h.Berth("node", "token", "web", "--ttl", "1s"), h.Berth("node", "token", "web", "--name", "desk")
	h.Fails(h.Command(rig.Binary(), "node", "token", "web", "--name", "desk"), "already")
	h.AwaitReason("web", api.ReasonServing)
	h.Berth("node", "delete", "desk", "--wait")
	c.AwaitClaim("expired", func(claim api.NodeClaim) bool { return strings.Contains(claim.Status.Message, "expired unused") })
	for _, line := range []string{late, withdrawn} {
		m.Fails(m.Shell(line), "expired or was withdrawn")
	}
}
