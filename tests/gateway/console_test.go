//go:build linux

package gateway

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/berth/berth/tests/internal/browser"
	"github.com/berth/berth/tests/internal/rig"
	"github.com/berth/berth/tests/interop/peer"
)

const markup = `<img src=x onerror=alert(1)>`

// visit goes to a page of the console that a browser shows, and waits for some words on it.
func visit(b *browser.Browser, page, words string) {
	b.T.Helper()
	b.Eval(`location.hash = %s`, "#/"+page)
	b.Await(words)
}

// One story, since a PDS and a browser are dear. Its guests never boot.
func TestConsole(t *testing.T) {
	w := newWorld(rig.NewHost(t).WithBlankImage(), "", "nodes: {bootTimeout: 30m}")
	w.sell("ssh: {listen: '127.0.0.1:2222'}")

	t.Log("an account that is not admitted is told what to do")
	b := browser.Start(w.Host)
	b.Do(chromedp.Navigate(origin))
	b.Await("Sign in")
	b.Look("sign-in")
	b.Enter(markup)
	b.Await(`"` + markup + `" is not a handle`)
	b.Look("sign-in-mistyped")
	b.Fill("handle", w.carol.Handle)
	b.Enter("")
	approve(b, w.carol)
	b.Await("Ask its operator to vouch for you")

	t.Log("a tenant signs in for a command line, and creates a cluster with the keyboard alone")
	b = browser.Start(w.Host)
	terminal := w.login(b, w.alice)
	visit(b, "", "You have no cluster yet")
	b.Look("clusters-empty")
	b.Do(chromedp.KeyEvent(kb.Tab))
	b.Enter("demo")
	b.Await("#/clusters/demo")
	b.Await("Ready")
	b.Await(origin + ":")
	first := w.download(b, "demo")
	b.Press("Revoke")
	b.Await("Revoked")
	w.Fails(first.KubectlCommand("get", "--raw", "/version"), "revoked")
	w.download(b, "demo")
	b.Await("\nValid\n")
	fetch(b, "POST", "/api/clusters/revokeKubeconfig", fields{"name": "demo", "serial": b.Eval(`document.querySelector("td code").innerText`)})
	b.AwaitGone("\nValid\n")
	second := w.download(b, "demo")

	t.Log("a Job rents a node with the tenant's grant")
	b.Await("You vouch for none")
	visit(b, "account", "You have no token")
	b.Press("Vouch")
	b.Await("Withdraw")
	visit(b, "clusters/demo", "There is no node")
	b.Fill("job", "hello")
	b.Press("Run")
	b.Await("waiting for a node")
	b.Await("from " + w.operator.DID)
	awaitStep(b, "Boot the VM")
	b.Await("Receipt signed")
	b.Look("job-waiting")
	visit(b, "clusters/demo", "Valid")
	b.Look("cluster")

	t.Log("names stay text")
	visit(b, "account", "You have no key")
	b.Fill("label", markup)
	b.Press("Create token")
	b.Await("It is shown only now")
	b.Await(markup)
	b.Fill("key", "not a key")
	b.Press("Add key")
	b.Await("paste the contents of a .pub file")
	b.Look("account")
	checkAccountPage(w, b)
	checkEndedGrant(w, b, second)
	checkStaleTab(w, b)
	visit(b, "clusters/"+markup, "You have no cluster "+markup)
	b.Look("cluster-missing")

	t.Log("volumes show with their quota, and one that is kept can be deleted")
	for _, name := range []string{"notes", "old"} {
		second.Apply(fmt.Sprintf("kind: PersistentVolumeClaim\napiVersion: v1\nmetadata: {name: %s}\nspec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}", name))
	}
	second.Kubectl("wait", "pvc/old", "--for=jsonpath={.status.phase}=Bound")
	old := second.Kubectl("get", "pvc/old", "-o", "jsonpath={.spec.volumeName}")
	second.Kubectl("patch", "pv", old, "-p", `{"spec": {"persistentVolumeReclaimPolicy": "Retain"}}`)
	// No node boots here to use it, and one that was never used is not kept.
	w.Output(w.Command("sh", "-c", `sed -i 's/^{/{"used": true,/' "$0"/volumes/*/"$1"/volume.json`, w.State, old))
	second.Kubectl("delete", "pvc/old", "pv/"+old)
	visit(b, "", "2 GiB of 50 GiB in volumes")
	visit(b, "clusters/demo", "Kept")
	b.Look("cluster-volumes")
	b.Press("Delete volume")
	b.Press("Delete the volume")
	visit(b, "", "1 GiB of 50 GiB in volumes")

	checkCrossSite(w, b)
	checkOperator(w)
	checkCommands(w, terminal)

	t.Log("stop, start, sign out, delete")
	visit(b, "clusters/demo", "Ready")
	node := admin(w.Host, "get", "nodeclaims", "-A", "-o", "jsonpath={.items[-1].metadata.name}")
	second.Apply(rig.LocalVolume(node))
	named := "default/data on node " + node
	b.Await(named)
	for _, args := range [][]string{{"stop", "demo"}, {"delete", "demo"}, {"revoke-owner", w.alice.DID}, {"revoke-owner", w.alice.DID, "--state-dir", w.State}} {
		terminal.fails(named, append([]string{"cluster"}, args...)...)
	}
	for _, button := range []string{"Delete", "Stop"} {
		b.Press(button)
		b.Await("these local volumes is destroyed")
		if listed := b.Eval(`document.querySelector("dialog li").innerText`); listed != named {
			t.Errorf("%s names %q", button, listed)
		}
		if asked := b.Eval(`document.querySelector("dialog").innerText`); strings.Contains(asked, "default/notes") != (button == "Delete") {
			t.Errorf("%s asks %q", button, asked)
		}
		b.Look("volumes-" + strings.ToLower(button))
		// A button ignores a click until its last action is over.
		b.Press("Cancel")
		b.Do(chromedp.WaitNotPresent(chromedp.CSS("button[aria-disabled]")))
	}
	b.Press("Stop")
	b.Press("Stop and destroy them")
	b.Await("Its objects are kept. Press")
	if left := admin(w.Host, "get", "nodeclaims", "-A", "-o", "name"); left != "" {
		t.Errorf("the stopped cluster has %s", left)
	}
	visit(b, "", "Stopped")
	b.Look("clusters")
	visit(b, "clusters/demo", "Stopped")
	b.Press("Download")
	b.Await("is stopped")
	b.Press("Start")
	b.Await("demo\nReady")
	b.AwaitGone("is stopped")
	second.Kubectl("delete", "job", "hello")
	visit(b, "account", "Sign out")
	b.Press("Sign out")
	b.Look("sign-out")
	b.Press("Sign out everywhere")
	b.Await("Sign in")
	rig.Eventually(t, func() error {
		if got := w.Run(second.KubectlCommand("get", "namespaces")); !strings.Contains(got.Stderr, "revoked") {
			return fmt.Errorf("after signing out, kubectl gives %+v", got)
		}
		return nil
	})
	terminal.fails("sign in again", "cluster", "list")
	terminal.berth("logout")

	b = w.signIn(w.alice)
	visit(b, "clusters/demo", "Ready")
	b.Press("Delete")
	b.Press("Delete it")
	b.Await("You have no cluster yet")
}

// download returns a cluster with a kubeconfig from its page, which kubectl has used.
func (w *world) download(b *browser.Browser, name string) *rig.Cluster {
	w.T.Helper()
	c := &rig.Cluster{Host: w.Host, Name: name, Kubeconfig: b.Download("Download", name+".kubeconfig")}
	if who := c.Kubectl("auth", "whoami"); !strings.Contains(who, w.alice.DID) {
		w.T.Errorf("the kubeconfig is that of\n%s", who)
	}
	return c
}

// awaitStep waits until a rental is at a step.
func awaitStep(b *browser.Browser, step string) {
	b.T.Helper()
	rig.Eventually(b.T, func() error {
		if at, _ := b.Try(`document.querySelector("[aria-current=step]").innerText`); strings.TrimSpace(at) != step {
			return fmt.Errorf("the rental is at %q, want %q:\n%s", at, step, b.Text())
		}
		return nil
	})
}

// checkCrossSite acts from the page of another origin under the console's own domain, as a tenant's app has it.
func checkCrossSite(w *world, b *browser.Browser) {
	b.Do(chromedp.Navigate("https://" + peer.Berth + ":" + w.serveApp()))
	for _, path := range []string{"/api/clusters/deleteCluster", "/api/clusters/controlPlaneDown", "/xrpc/" + nsid("deleteCluster")} {
		b.Eval(`fetch(%s, {method: "POST", mode: "no-cors", credentials: "include", body: '{"name": "demo"}'}).catch(String)`, origin+path)
	}
	if read := b.Eval(`fetch(%s, {credentials: "include"}).then(r => r.text(), () => document.cookie)`, origin+"/session"); read != "" {
		w.T.Errorf("another origin reads %q", read)
	}
	b.Do(chromedp.Navigate(origin))
	if got := fetch(b, "GET", "/api/clusters/listClusters", nil); !strings.Contains(got, `"phase":"Ready","running":true`) {
		w.T.Errorf("after requests from another origin, the clusters are %s", got)
	}
	if status := b.Eval(`fetch("/operator/api/clusters").then(r => r.status)`); status != "401" {
		w.T.Errorf("a tenant's browser gets %s from the operator's console", status)
	}
}

// serveApp serves an empty page on another port of the gateway's name, which is the same site and gets the same cookies.
func (w *world) serveApp() (port string) {
	server := &http.Server{ReadHeaderTimeout: rig.Patience, Handler: http.HandlerFunc(func(to http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(to, "<!doctype html>an app")
	})}
	listener := w.Listen("127.0.0.1:8444")
	go func() { _ = server.ServeTLS(listener, w.pds.CertFile, w.pds.CertFile) }()
	w.T.Cleanup(func() { _ = server.Close() })
	return "8444"
}

func checkOperator(w *world) {
	w.T.Log("the operator's link works once")
	link, b := strings.TrimSpace(w.Berth("console")), browser.Start(w.Host)
	b.Do(chromedp.Navigate(origin + "/operator/"))
	b.Await("sudo berth console")
	b.Eval(`location.assign(%s)`, link)
	for _, words := range []string{"Nothing needs your attention", " cores", "1 Ready", "CPUs sold"} {
		b.Await(words)
	}
	drawn := b.Eval(`document.querySelector("polyline").outerHTML`)
	rig.Eventually(w.T, func() error {
		if b.Eval(`document.querySelector("polyline").outerHTML`) == drawn {
			return fmt.Errorf("the plot stays at %s", drawn)
		}
		return nil
	})
	b.Look("operator")
	for page, words := range map[string]string{"clusters": "default/notes", "guests": w.alice.Handle, "contracts": "Chosen", "logs": "Berth is ready"} {
		visit(b, page, "#/"+page)
		b.Await(words)
		b.Look("operator-" + page)
	}
	visit(b, "clusters", w.alice.Handle)
	b.Eval(`document.querySelector("td a").click()`)
	b.Await("kube-scheduler")
	b.Await(".go:")
	b.Look("operator-cluster-log")
	visit(b, "guests", w.alice.Handle)
	b.Eval(`document.querySelector("td a").click()`)
	b.Await("Log of guest")
	b.Look("operator-guest-log")
	checkOperatorsClusters(w, b)
	visit(b, "", "Sign out")
	b.Press("Sign out")
	b.Await("Get a link")
	b.Eval(`location.assign(%s)`, link)
	b.Await("This link was used already")
	b.Look("operator-link-used")

	w.T.Log("the control API's port has the same console, and still nothing else without a certificate")
	local := strings.TrimSpace(w.Berth("console", "--local"))
	b.Do(chromedp.Navigate(local))
	b.Await("Nothing needs your attention")
	// The server ends a connection that it has answered with 401, and with it any request that was on its way.
	if got := b.Eval(`Array.fromAsync(["/berth/v1/status", "/apis", "/operator/%%2e%%2e%%2fapis"], path => fetch(path).catch(() => fetch(path)).then(r => r.status))`); strings.HasPrefix(local, origin+"/") || got != "401,401,404" {
		w.T.Errorf("at %s, the control API answers a browser with %s", local, got)
	}
}
