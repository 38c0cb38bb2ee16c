//go:build linux

package nodes

import (
	"bufio"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/tests/internal/rig"
)

// Two machines, each behind a NAT of its own, download all that a node runs from the daemon. Their certificates last a minute.
func TestOwnMachines(t *testing.T) {
	t.Parallel()
	net := rig.NewInternet(t)
	h := net.Connect(rig.NewHost(t))
	left, right := rig.NewMachine(net.BehindNAT()), rig.NewMachine(net.BehindNAT())
	const config = `{links: {addresses: [11.0.1.2]}, certificates: {lifetime: 1m}, nodes: {hold: 1s, mirrors: {registry.example.org: ["http://11.0.1.2:5000"]}}}`
	d := h.Serve(config)
	c := cluster{h.Create("web")}
	h.Berth("cluster", "load-image", "web", h.ProbeImage(image))
	early, recent := filepath.Join(t.TempDir(), "early"), filepath.Join(t.TempDir(), "recent")
	h.Berth("cluster", "backup", "web", "--to", early)

	line := strings.TrimSpace(h.Berth("node", "token", "web", "--name", "left"))
	leftAgent := left.StartAgent("ulimit -Sn 1024; " + line)
	c.AwaitClaim("joined", func(claim api.NodeClaim) bool { return claim.Phase() != api.ClaimPending })
	right.Fails(right.Shell(line), "another machine has joined with this token")
	rightAgent := c.Join(right, "right")
	c.AwaitNode("left")
	c.AwaitNode("right")
	first := new(pki.Pair)
	rig.Check(t, first.UnmarshalText([]byte(right.Output(right.Shell("cat /run/berth-node/client.pem")))))
	left.Fails(left.Shell("berth node run"), "running as a node already")

	ca, err := pki.NewCA("probe")
	rig.Check(t, err)
	pair, err := ca.Issue(pki.Leaf{Hosts: []string{"server.default.svc"}, NotAfter: pki.Forever()})
	rig.Check(t, err)
	c.Kubectl("create", "secret", "generic", "tls", "--from-file=pair.pem="+h.File(string(pair.PEM())))
	const dataClaim = "{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data}, spec: {storageClassName: local, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}"
	clientPod := pod("client", "volumeMounts: [{name: data, mountPath: /data}]", on("left")+"securityContext: {runAsUser: 1000}, volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]")
	c.ApplyFlow(service("server"), dataClaim, clientPod,
		pod("server", "volumeMounts: [{name: tls, mountPath: /tls}]", on("right")+"volumes: [{name: tls, secret: {secretName: tls}}]"))
	client := c.AwaitPod("client", nil)
	server := c.AwaitPod("server", nil)
	c.awaitContainerd("left", "2.")
	checkFileLimit(c, "client", left)

	t.Log("pods reach each other and the apiserver")
	c.AwaitKubectl("server hears "+client.Status.PodIP, inPod("client", "get", "http://server/")...)
	c.transfer("client", "server.default.svc.cluster.local")
	c.AwaitKubectl("gitVersion", inPod("client", "get", "https://kubernetes.default/version")...)
	checkIssuer(c)

	t.Log("the apiserver reaches the nodes")
	c.AwaitKubectl("serving", "logs", "server")
	c.Kubectl("cp", h.File("copied"), "server:/copy")
	c.AwaitKubectl("copied", inPod("server", "read", "/copy")...)
	checkPortForward(c)
	checkSlowReader(c, "server")
	checkProxies(c, server)
	checkProxiesReachOnlyNodes(c)
	checkExtensions(c, ca)
	checkPosing(c, left, right)

	t.Log("images reach nodes that are there already, and mirrors are asked")
	h.Berth("cluster", "load-image", "web", h.ProbeImage("berth.test/late:1"))
	c.Kubectl("run", "late", "--labels=app=late", "--image=berth.test/late:1", "--image-pull-policy=Never", "--", "serve")
	c.AwaitPod("late", nil)
	checkMirror(c)

	t.Log("a link that is down shows, and the pods outlive their agent")
	c.Kubectl(inPod("client", "write", "/data/note", "kept")...)
	leftAgent.Signal("KILL")
	c.AwaitCondition(api.ConditionNodeLinksUp, "Down", "left")
	h.Fails(c.KubectlCommand("logs", "client"), "the link of node left is down")
	leftAgent = left.StartAgent("berth node run")
	c.AwaitKubectl("kept", inPod("client", "read", "/data/note")...)

	t.Log("the nodes outlive a crash of the daemon")
	d.Kill()
	h.Serve(config)
	c.AwaitKubectl("server hears", inPod("client", "get", "http://server/")...)
	if now := c.AwaitPod("client", nil); now.UID != client.UID || now.Status.ContainerStatuses[0].RestartCount != 0 {
		t.Errorf("the pod was started again: %+v", now.Status)
	}

	t.Log("certificates are renewed before they expire")
	time.Sleep(time.Until(first.Cert.NotAfter.Add(time.Second)))
	c.AwaitKubectl("serving", "logs", "server")
	c.ApplyFlow(pod("after", "", on("right")))
	c.AwaitPod("after", nil)

	t.Log("a volume's data goes with its claim, and the scaler leaves the machines alone")
	volumes := filepath.Join(left.Dir, "var/lib/berth-node/volumes")
	c.Kubectl("delete", "pod/client", "pod/late", "pvc/data")
	c.AwaitKubectl("No resources", "get", "pv")
	if left, err := os.ReadDir(volumes); err != nil || len(left) > 0 {
		t.Errorf("the node still has the volumes %v (%v)", left, err)
	}
	c.AwaitNode("left")

	t.Log("a released machine stops its pods and forgets the cluster")
	h.Berth("node", "delete", "right", "--wait")
	rig.Check(t, <-rightAgent.Ended)
	if running := right.Output(right.Shell("cat /proc/[0-9]*/comm; ls /var/lib/berth-node")); regexp.MustCompile(`(?m)^(program|node.json)$`).MatchString(running) {
		t.Errorf("the released machine still has:\n%s", running)
	}
	c.AwaitKubectl("!NotFound", "get", "node/right")
	c.AwaitKubectl("!NotFound", "get", "pod/server")

	t.Log("a machine stays joined through a restore, also of a backup from before it joined")
	c.ApplyFlow(dataClaim, clientPod)
	c.AwaitPod("client", nil)
	c.Kubectl(inPod("client", "write", "/data/note", "restored")...)
	h.Berth("cluster", "backup", "web", "--to", recent)
	h.Berth("cluster", "restore", "web", "--from", recent, "--wait")
	c.AwaitNode("left")
	c.AwaitKubectl("restored", inPod("client", "read", "/data/note")...)
	if events := c.Kubectl("get", "events"); strings.Contains(events, "VolumeLost") {
		t.Errorf("a volume is said to be lost:\n%s", events)
	}
	h.Berth("cluster", "restore", "web", "--from", early, "--wait")
	c.AwaitNode("left")
	// A kubelet that has yet to see its new Node's capacity rejects a pod, which only a controller replaces.
	c.ApplyFlow(deployment("again", 1, ""))
	c.AwaitPod("again", nil)

	t.Log("a machine waits out a stop, and goes with its cluster")
	h.Berth("cluster", "stop", "web", "--wait")
	h.Berth("cluster", "start", "web", "--wait")
	c.AwaitNode("left")
	h.Berth("cluster", "delete", "web", "--wait")
	rig.Check(t, <-leftAgent.Ended)
	if objects := c.admin("get", "nodeclaims,clusterlinks", "-A", "-o", "name"); objects != "" {
		t.Errorf("these objects are left:\n%s", objects)
	}
}

func checkPortForward(c cluster) {
	forward := c.KubectlCommand("port-forward", "pod/server", "18080:8080")
	lines, err := forward.StdoutPipe()
	rig.Check(c.T, err)
	c.Start(forward)
	defer func() { _, _ = forward.Process.Kill(), forward.Wait() }()
	bufio.NewScanner(lines).Scan()
	response, err := (&http.Client{Transport: &http.Transport{DialContext: c.Dial}}).Get("http://127.0.0.1:18080/")
	rig.Check(c.T, err)
	defer response.Body.Close()
	if body, _ := io.ReadAll(response.Body); !strings.HasPrefix(string(body), "server hears") {
		c.T.Errorf("the forwarded port gives %q", body)
	}
}

func checkExtensions(c cluster, ca *pki.Pair) {
	bundle := base64.StdEncoding.EncodeToString(ca.CertPEM())
	extensions := []string{
		fmt.Sprintf(`{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingWebhookConfiguration, metadata: {name: probe}, webhooks: [{
			name: probe.berth.test, admissionReviewVersions: [v1], sideEffects: None,
			rules: [{apiGroups: [""], apiVersions: [v1], resources: [resourcequotas], operations: [CREATE]}],
			clientConfig: {caBundle: %s, service: {namespace: default, name: server, path: /admit}}}]}`, bundle),
		fmt.Sprintf(`{apiVersion: apiregistration.k8s.io/v1, kind: APIService, metadata: {name: v1.probe.test}, spec: {group: probe.test, version: v1,
			groupPriorityMinimum: 100, versionPriority: 1, caBundle: %s, service: {namespace: default, name: server}}}`, bundle),
	}
	c.ApplyFlow(extensions...)
	c.AwaitKubectl("!the probe says no", "create", "quota", "refused", "--dry-run=server")
	c.AwaitKubectl("echoes", "get", "--raw", "/apis/probe.test/v1")
	c.Kubectl("delete", "apiservice/v1.probe.test", "validatingwebhookconfiguration/probe")
}

// checkPosing tries the left node's certificate in each place where it must not count.
func checkPosing(c cluster, left, right *rig.Machine) {
	port := c.Object(c.Name).Status.Front.Port
	as := func(from *rig.Host, address string, args ...string) *exec.Cmd {
		pem := c.File(left.Output(left.Shell("cat /run/berth-node/client.pem")))
		return from.Command(rig.Program("kubectl"), append([]string{
			"--server", fmt.Sprintf("https://%s:%d", address, port), "--insecure-skip-tls-verify", "--client-certificate", pem, "--client-key", pem,
		}, args...)...)
	}
	const overLink, secret = "198.18.255.254", "/api/v1/namespaces/default/secrets/tls"
	left.Output(as(left.Host, overLink, "get", "--raw", "/api/v1/nodes/left"))
	left.Fails(as(left.Host, overLink, "get", "--raw", secret), "Forbidden")
	left.Fails(as(left.Host, overLink, "annotate", "node", "right", "a=b"), "Forbidden")
	left.Fails(as(left.Host, overLink, "label", "node", "left", "--overwrite", "kubernetes.io/hostname=right"), "must be its own name")
	left.Fails(as(left.Host, overLink, "label", "node", "left", "node-restriction.kubernetes.io/own-machine-"), "not allowed to modify")
	mirror := c.File(fmt.Sprintf(`{apiVersion: v1, kind: Pod, metadata: {name: decoy, labels: {app: server}, annotations: {kubernetes.io/config.mirror: a},
		ownerReferences: [{apiVersion: v1, kind: Node, name: left, uid: %s, controller: true}]}, spec: {nodeName: left, containers: [{name: a, image: a}]}}`,
		c.Kubectl("get", "node", "left", "-o", "jsonpath={.metadata.uid}")))
	left.Fails(as(left.Host, overLink, "create", "--validate=false", "-f", mirror), "may not create pods")
	right.Fails(as(right.Host, overLink, "get", "--raw", "/api/v1/nodes/left"), "no node of that name has joined")
	c.Fails(as(c.Host, "127.0.0.1", "get", "--raw", "/api/v1/nodes/left"), "no node of that name has joined")
}

// checkIssuer has a pod find the keys that sign its token, as a verifier would.
func checkIssuer(c cluster) {
	var issuer struct {
		Keys string `json:"jwks_uri"`
	}
	document := c.Kubectl(inPod("client", "get", "https://kubernetes.default.svc.cluster.local/.well-known/openid-configuration")...)
	rig.Check(c.T, json.Unmarshal([]byte(document), &issuer))
	rig.Contains(c.T, c.Kubectl(inPod("client", "get", issuer.Keys)...), `"use":"sig"`)
}

func checkMirror(c cluster) {
	asked := make(chan string, 64)
	go func() {
		_ = http.Serve(c.Listen("11.0.1.2:5000"), http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			asked <- r.URL.Path
			http.NotFound(w, r)
		}))
	}()
	c.Kubectl("run", "mirrored", "--image=registry.example.org/some/app:1")
	select {
	case path := <-asked:
		if path != "/v2/some/app/manifests/1" {
			c.T.Errorf("the mirror was asked for %s", path)
		}
	case <-time.After(rig.Patience):
		c.T.Error("the mirror was never asked")
	}
	c.Kubectl("delete", "pod", "mirrored", "--wait=false")
}
