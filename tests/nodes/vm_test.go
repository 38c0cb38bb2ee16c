//go:build linux && vm

package nodes

import (
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	core "k8s.io/api/core/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

// awaitBooted waits for a rented guest other than a known one. Under emulation, its boot and its join may each need a Patience.
func (c cluster) awaitBooted(known string) api.NodeClaim {
	c.T.Helper()
	claim := c.AwaitClaim("new", func(claim api.NodeClaim) bool { return !claim.Spec.OwnMachine && claim.Name != known })
	c.AwaitClaim("Joining", func(now api.NodeClaim) bool {
		if now.Name == claim.Name && now.Phase().Ended() {
			c.T.Fatalf("the claim is %s: %s", now.Phase(), now.Status.Message)
		}
		return now.Name == claim.Name && (now.Phase() == api.ClaimJoining || now.Phase() == api.ClaimRunning)
	})
	return claim
}

// killGuest ends the one guest that the daemon runs, for good.
func killGuest(d *rig.Daemon) {
	guests := d.AwaitMarket(func(m rig.Market) bool { return len(m.Bidders[0].Status.Guests) == 1 }).Bidders[0].Status.Guests
	d.BreakGuest(guests[0].ID)
}

// One story, since each boot is dear: from no node to a rented one, through its faults, and back to none.
func TestVMNodesComeAndGo(t *testing.T) {
	net := rig.NewInternet(t)
	h := net.Connect(rig.NewHost(t))
	const config = "nodes: {hold: 5s, bidderPause: 10s, smallest: {cpus: 2}}"
	d := h.Serve(config)
	h.ShowGuests()
	h.Berth("market", "up", "--wait")
	c := cluster{h.Create("web", "--version", "1.34.0")}
	h.Berth("cluster", "load-image", "web", h.ProbeImage(image))

	t.Log("a Job rents a node, through a gateway that borrows the market's requester")
	c.admin("apply", "-f", h.File("---\n{apiVersion: socialweb.computer/v1alpha1, kind: Gateway, metadata: {name: nodes, namespace: local--requester},"+
		" spec: {profile: requester, requesterRef: {name: requester}}}"))
	c.admin("patch", "cluster", "web", "--type=merge", "-p", `{"spec": {"gateway": {"namespace": "local--requester", "name": "nodes"}}}`)
	c.admin("wait", "gateway/nodes", "-n", "local--requester", "--for=condition=Ready", "--timeout=4m")
	c.ApplyFlow(job("sum"))
	first := c.AwaitNode(c.awaitBooted("").Name)
	uid, did, _ := strings.Cut(c.admin("get", "gateway/nodes", "-n", "local--requester", "-o", "jsonpath={.metadata.uid} {.status.did}"), " ")
	if contract := c.contracts()[0]; contract.Labels[api.GatewayLabel] != uid || !strings.HasPrefix(contract.Status.Contract.Accept.URI, "at://"+did+"/") {
		t.Errorf("the gateway %s of %s has rented with %+v", uid, did, contract)
	}
	sum := c.AwaitPod("sum", nil).Name
	c.AwaitKubectl("the apiserver is [10.43.0.1]", "logs", sum)
	c.Kubectl(inPod(sum, "write", "/note", "written")...)
	checkNode(c, first)

	t.Log("neither a crash of the daemon nor its update changes anything")
	d.Kill()
	d = h.Serve(config)
	d.Reexecute()
	c.AwaitKubectl("written", inPod(sum, "read", "/note")...)
	if claims, contracts := c.Claims(), c.contracts(); len(claims) != 1 || claims[0].UID != first.UID || len(contracts) != 1 {
		t.Fatalf("there are %d claims and %d contracts:\n%s", len(claims), len(contracts), h.Berth("node", "list"))
	}

	t.Log("a node whose claim and contract are lost is adopted")
	d.Kill()
	d.Count("berth_"+d.Status.Appliance+"_objects", `WITH lost AS (DELETE FROM kine WHERE name LIKE '%/nodeclaims/%' OR name LIKE '%/computecontracts/%' RETURNING 1) SELECT count(*) FROM lost`)
	d = h.Serve(config)
	h.ShowGuests()
	if adopted := c.AwaitNode(first.Name); !adopted.Spec.AdoptJoinedNode || adopted.Status.Contract.Receipt != first.Status.Contract.Receipt || len(c.Claims()) != 1 {
		t.Fatalf("the claim is %+v", adopted)
	}

	t.Log("the guest and a machine, each behind a NAT, share a pod network with policies")
	c.ApplyFlow(deployment("server", 1, ""), service("server"))
	c.AwaitPod("server", nil)
	desk := c.Join(rig.NewMachine(net.BehindNAT()), "desk")
	c.AwaitNode("desk")
	c.ApplyFlow(pod("client", "", on("desk")))
	c.AwaitPod("client", nil)
	c.transfer("client", "server")
	const policy = "{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: server}, spec: {podSelector: {matchLabels: {app: server}}, ingress: [{from: [{podSelector: {matchLabels: {friend: 'yes'}}}]}]}}"
	c.ApplyFlow(policy)
	c.AwaitKubectl("!timeout", inPod("client", "get", "http://server/")...)
	c.Kubectl("label", "pod", "client", "friend=yes")
	c.AwaitKubectl("hears", inPod("client", "get", "http://server/")...)

	t.Log("a disruption budget keeps a node that is not needed")
	c.ApplyFlow("{apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: server}, spec: {minAvailable: 1, selector: {matchLabels: {app: server}}}}")
	c.Kubectl("delete", "job", "sum")
	c.Await(func() error {
		if !strings.Contains(d.Log(), "disruption budget") {
			return fmt.Errorf("no eviction was refused:\n%s", h.Berth("node", "list"))
		}
		return nil
	})
	h.Berth("node", "delete", "desk", "--wait")
	rig.Check(t, <-desk.Ended)
	c.Kubectl("delete", "pdb,networkpolicy", "server")
	c.AwaitPod("server", func(pod core.Pod) bool { return pod.Spec.NodeName == first.Name })

	t.Log("a node stays reachable through an upgrade, and is then replaced")
	c.admin("patch", "marketnetwork", "local", "--type=json", "-p", `[{"op": "add", "path": "/spec/apps/0/sell", "value": {"cpuOvercommitPercent": 200}}]`)
	h.Berth("cluster", "upgrade", "web", "--version", "1.34.3", "--pod-wait", "0s", "--wait")
	c.AwaitKubectl("hears", inPod(c.AwaitPod("server", nil).Name, "get", "http://server/")...)
	second := c.awaitBooted(first.Name)
	if draining := c.AwaitNode(first.Name).Status.Draining; draining != "" {
		t.Errorf("the node is drained for %s before its successor is ready", draining)
	}
	c.AwaitNode(second.Name)
	c.AwaitPod("server", func(pod core.Pod) bool { return pod.Spec.NodeName == second.Name })
	c.AwaitKubectl("!not found", "get", "node", first.Name)
	c.AwaitKubectl("v1.34.3", "get", "node", second.Name)
	c.admin("patch", "marketnetwork", "local", "--type=json", "-p", `[{"op": "remove", "path": "/spec/apps/0/sell"}]`)
	h.Berth("cluster", "scale", "web", "--min-nodes", "1", "--wait")
	h.Berth("cluster", "scale", "web", "--min-nodes", "0")

	t.Log("a node near the end of its contract is replaced first, and warns of its volume")
	desk = checkExpiry(c, second, desk.Machine)

	t.Log("a guest that is killed is lost, and another node takes its pod")
	c.Kubectl("cordon", "desk")
	c.Kubectl("delete", "pod", "--selector", "app=server", "--wait=false")
	c.AwaitPod("server", func(pod core.Pod) bool { return pod.Spec.NodeName == second.Name })
	c.Kubectl("uncordon", "desk")
	killGuest(d)
	c.AwaitClaim("Lost", func(claim api.NodeClaim) bool {
		return claim.Phase() == api.ClaimLost && strings.Contains(claim.Status.Message, "vmm_exited")
	})
	c.AwaitPod("server", func(pod core.Pod) bool { return pod.Spec.NodeName == "desk" })

	t.Log("when the work is done, all is given back")
	c.Kubectl("delete", "--ignore-not-found", "deployment/server", "pod/db", "pvc/data")
	h.Berth("node", "delete", "desk", "--wait")
	rig.Check(t, <-desk.Ended)
	awaitNothingRented(c)
	c.AwaitKubectl("No resources", "get", "nodes")
}

func checkNode(c cluster, claim api.NodeClaim) {
	var node core.Node
	rig.Check(c.T, json.Unmarshal([]byte(c.Kubectl("get", "node", claim.Name, "-o", "json")), &node))
	status := c.Object(c.Name).Status
	if node.Spec.ProviderID != "socialweb://"+status.Instance+"/"+claim.Name || node.Labels["node.socialweb.computer/cluster"] != status.Instance {
		c.T.Errorf("the node has the id %s and the labels %v", node.Spec.ProviderID, node.Labels)
	}
	if status.NodeExpiry == nil || *status.NodeExpiry != claim.Status.ExpiresAt.Unix() || claim.Status.Warning != "" {
		c.T.Errorf("nodeExpiry is %v, with the claim %+v", status.NodeExpiry, claim.Status)
	}
	for _, shown := range []string{c.Berth("node", "list"), c.Berth("cluster", "get", c.Name)} {
		if !strings.Contains(shown, claim.Name) || !strings.Contains(shown, claim.Status.Contract.Winner) {
			c.T.Errorf("the node or its bidder is missing from:\n%s", shown)
		}
	}
}

// checkExpiry moves the end of a contract close, in place of waiting a day for it. A machine stands in for the successor, which saves a boot.
func checkExpiry(c cluster, old api.NodeClaim, m *rig.Machine) rig.Agent {
	expire := func(after time.Duration) {
		end := time.Now().Add(after).UTC().Format(time.RFC3339)
		c.admin("patch", "nodeclaim", old.Name, "--subresource=status", "--type=merge", "-p", `{"status": {"expiresAt": `+strconv.Quote(end)+`}}`)
	}
	c.ApplyFlow("{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data}, spec: {storageClassName: local, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}",
		pod("db", "volumeMounts: [{name: data, mountPath: /data}]", "volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]"))
	c.AwaitPod("db", nil)
	expire(29 * time.Minute)
	c.AwaitClaim("warning", func(claim api.NodeClaim) bool {
		return strings.Contains(claim.Status.Warning, "default/data ends with node")
	})
	c.AwaitKubectl("VolumeEnding", "describe", "pvc", "data")
	if shown := c.Berth("cluster", "get", c.Name); !strings.Contains(shown, "takes its data to the appliance") {
		c.T.Errorf("there is no warning in:\n%s", shown)
	}
	c.AwaitClaim("a successor", func(claim api.NodeClaim) bool {
		return claim.Live() && claim.Status.Contract.RFP.URI != "" && claim.Name != old.Name
	})
	if draining := c.AwaitNode(old.Name).Status.Draining; draining != "" {
		c.T.Errorf("the node is drained for %s before its successor is ready", draining)
	}

	desk := c.Join(m, "desk")
	c.AwaitPod("server", func(pod core.Pod) bool { return pod.Spec.NodeName == "desk" })
	c.AwaitPod("db", nil)
	expire(24 * time.Hour)
	c.AwaitClaim("kept", func(claim api.NodeClaim) bool { return claim.Name == old.Name && claim.Status.Draining == "" })
	return desk
}
