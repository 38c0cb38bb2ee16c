//go:build linux

package gateway

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/tests/internal/browser"
	"github.com/berth/berth/tests/internal/rig"
)

const probe = "berth.test/probe:1"

func runJob(b *browser.Browser, name, image, args string) {
	b.T.Helper()
	visit(b, "clusters/demo", "demo\nReady")
	b.Fill("job", name)
	b.Fill("image", image)
	b.Fill("args", args)
	b.Press("Run")
}

// The node is a machine of the tenant's own, which is ready in seconds. TestVMTenant rents one.
func TestConsoleSaysWhatBecomesOfAJob(t *testing.T) {
	h := rig.NewHost(t)
	ca, err := pki.NewCA("apps")
	rig.Check(t, err)
	w := newWorld(h, "", fmt.Sprintf(`sharedPort: {url: "https://apps.example.org:8443", certFile: %q, keyFile: %[1]q}`, h.Certificate(ca, "apps.example.org", "*.apps.example.org")))
	b, owner := w.signIn(w.alice), "--owner="+w.alice.DID
	fetch(b, "POST", "/api/clusters/createCluster", fields{"name": "demo"})

	t.Log("without a bidder, the step is one that a tenant can take")
	runJob(b, "hello", probe, "say\nhello")
	b.Await("no bidder has been found: vouch for one under Account")
	b.AwaitGone("berth market")
	awaitStep(b, "Find a bid")
	b.AwaitGone("Bid accepted")
	b.Look("job-no-bidder")

	t.Log("nor does a bidder that sells nothing give a record's error")
	b.Press("Stop Job")
	b.Press("Stop the Job")
	b.Await("There is no Job")
	w.Berth("config", "apply", w.File(w.configuration("", fmt.Sprintf("bidders: [%q]", w.bob.DID))))
	awaitGateway(w.Host, "default", "gateway", api.GatewayReady, "")
	fetch(b, "POST", "/api/bidders", fields{"did": w.bob.DID, "vouched": true})
	runJob(b, "hello", probe, "say\nhello")
	b.Await("is not selling now")

	t.Log("an own machine has no steps of a rental")
	w.Berth("cluster", "load-image", "demo", w.ProbeImage(probe), owner)
	rig.NewMachine(w.Host).StartAgent(strings.TrimSpace(w.Berth("node", "token", "demo", "--name", "attic", owner)))
	b.Await("the probe says hello")
	if steps := b.Eval(`[...document.querySelectorAll(".stack")].find(node => node.innerText.includes("attic")).querySelector("ol").innerText`); strings.Contains(steps, "Bid") {
		t.Errorf("the own machine has the steps %q", steps)
	}

	t.Log("a name is not run twice")
	runJob(b, "hello", probe, "say\nagain")
	b.Await("There is a Job hello already")

	t.Log("mistakes are explained")
	runJob(b, "mistyped", "berth.test/prboe:1", "")
	b.Await("The image berth.test/prboe:1 cannot be pulled")
	b.Look("job-mistyped")
	runJob(b, "capitals", "Probe One", "")
	b.Await("is not the name of an image")
	visit(b, "clusters/demo", "capitals")
	// The cluster's name on the shared port leads nowhere here.
	c := &rig.Cluster{Host: h, Name: "demo", Kubeconfig: h.File(regexp.MustCompile(`server: https://(.*):8443`).ReplaceAllString(
		h.Berth("cluster", "kubeconfig", "demo", owner), "server: https://127.0.0.1:8443\n    tls-server-name: $1"))}
	c.Kubectl("create", "job", "one-line", "--image", probe, "--namespace", "kube-public", "--", "echo hello")
	visit(b, "clusters/demo/jobs/kube-public/one-line", "Put each argument on a line of its own")
	runJob(b, "long", probe, "say\n"+strings.Repeat("long ", 12000)+"\n")
	b.Await("Succeeded")
	b.AwaitGone("The log is cut")
	c.Kubectl("create", "job", "longer", "--image", probe, "--", "/program", "say", strings.Repeat("line\n", 1200))
	visit(b, "clusters/demo/jobs/default/longer", "The log is cut")

	t.Log("a log that is gone is not said to be empty")
	visit(b, "clusters/demo/jobs/default/hello", "the probe says hello")
	c.Kubectl("delete", "pods", "--selector", "job-name=hello")
	b.Await("its log was not kept")
	c.Kubectl("delete", "job", "hello")
	b.Await("Go back to")
	b.AwaitGone("Succeeded")

	t.Log("workloads show with their addresses")
	c.Kubectl("create", "deployment", "shop", "--image", probe, "--", "/program", "serve")
	c.Kubectl("create", "service", "loadbalancer", "shop", "--tcp", "80:8080")
	c.Kubectl("create", "ingress", "shop", "--rule", "/*=shop:80")
	visit(b, "clusters/demo", "1 of 1 ready")
	b.Await("kubectl describe service shop")
	rig.Eventually(t, func() error {
		if host := c.Kubectl("get", "ingress", "shop", "-o", "jsonpath={..hostname}"); host == "" || !strings.Contains(b.Text(), host) {
			return fmt.Errorf("the page lacks the Ingress's name %q:\n%s", host, b.Text())
		}
		return nil
	})
	b.Look("cluster-workloads")
}
