//go:build linux

package gateway

import (
	"os"
	"path/filepath"
	"strings"

	"github.com/berth/berth/tests/internal/browser"
	"github.com/berth/berth/tests/internal/rig"
)

// checkAccountPage is for an account with one token, whose secret still shows, and no SSH key.
func checkAccountPage(w *world, b *browser.Browser) {
	w.T.Log("tokens of one name differ by their ids, and a revoked one's secret goes")
	first := b.Eval(`document.querySelector("pre").innerText`)
	b.Fill("label", markup)
	b.Press("Create token")
	b.AwaitGone(first)
	second, id := b.Eval(`document.querySelector("pre").innerText`), b.Eval(`document.querySelectorAll("[role=status] code")[1].innerText`)
	if ids := b.Eval(`[...document.querySelectorAll("td[data-label=ID]")].map(cell => cell.innerText)`); strings.Count(ids, id) != 1 || strings.Count(ids, ",") != 1 {
		w.T.Errorf("the tokens are %q, and the second is %q", ids, id)
	}
	b.Eval(`document.querySelector(%s).click()`, `[aria-label="Revoke token `+id+`"]`)
	b.Press("Revoke it")
	b.AwaitGone(second)

	w.T.Log("each of two pasted keys is added")
	var pasted string
	var fingerprints []string
	for range 2 {
		key := filepath.Join(w.T.TempDir(), "key")
		w.Output(w.Command("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key))
		public, err := os.ReadFile(key + ".pub")
		rig.Check(w.T, err)
		pasted, fingerprints = pasted+string(public), append(fingerprints, strings.Fields(w.Output(w.Command("ssh-keygen", "-l", "-f", key)))[1])
	}
	b.Fill("key", pasted)
	b.Press("Add key")
	for _, fingerprint := range fingerprints {
		b.Await(fingerprint)
	}
}

// checkEndedGrant returns once the account has signed in again.
func checkEndedGrant(w *world, b *browser.Browser, c *rig.Cluster) {
	w.T.Log("a grant that has ended asks for a sign-in, which keeps the kubeconfigs")
	visit(b, "account", "SHA256:")
	w.pds.EndGrants(w.alice)
	b.Press("Remove")
	b.Await("Your clusters and kubeconfigs are kept")
	b.Look("grant-ended")
	b.Eval(`document.querySelector("dialog button.danger").click()`)
	approve(b, w.alice)
	b.Await("SHA256:")
	removed := b.Eval(`document.querySelector("td[data-label=Key]").innerText`)
	b.Press("Remove")
	b.AwaitGone(removed)
	c.Kubectl("get", "namespaces")
}

// checkStaleTab deletes a cluster behind the back of a page that gets no news.
func checkStaleTab(w *world, b *browser.Browser) {
	w.T.Log("a page that has missed a cluster's deletion creates no other")
	fetch(b, "POST", "/api/clusters/createCluster", fields{"name": "brief", "ttlSeconds": 3600})
	visit(b, "clusters/brief", "Will be deleted")
	b.Await("brief\nReady")
	b.Eval(`(parse => JSON.parse = text => (news => news.name === "brief" ? {...news, name: "hidden", deleted: true} : news)(parse(text)))(JSON.parse)`)
	w.Berth("cluster", "delete", "brief", "--owner", w.alice.DID)
	admin(w.Host, "wait", "--for=delete", "clusters", "-A", "--field-selector=metadata.name=brief", "--timeout=2m")
	b.Press("Download")
	b.Await("Cluster brief was deleted")
	if all := admin(w.Host, "get", "clusters", "-A", "-o", "name"); strings.Contains(all, "brief") {
		w.T.Errorf("the clusters are %s", all)
	}
	b.Eval(`location.reload()`)
	b.Await("You have no cluster brief")
}

// checkOperatorsClusters is for a browser of the operator's, while alice has the cluster demo.
func checkOperatorsClusters(w *world, b *browser.Browser) {
	w.T.Log("the operator filters by what the rows show")
	w.Berth("cluster", "create", "web", "--wait")
	visit(b, "clusters", w.alice.Handle)
	for filter, other := range map[string]string{"ALICE": "the operator's", "web": "demo"} {
		b.Fill("filter", filter)
		b.AwaitGone(other)
		if rows := b.Eval(`document.querySelector("table").tBodies[0].rows.length`); rows != "1" {
			w.T.Errorf("%s finds %s clusters", filter, rows)
		}
	}
	b.Fill("filter", "web")

	w.T.Log("and backs up, stops, starts and deletes")
	saved := b.Download("Back up", "web.berth")
	b.Press("Stop")
	b.Look("operator-stop")
	b.Press("Stop it")
	b.Await("Stopped")
	visit(b, "", "1 Ready, 1 Stopped")
	visit(b, "clusters", "Stopped")
	b.Fill("filter", "web")
	b.Press("Start")
	b.Await("Ready")
	b.Press("Delete")
	b.Press("Delete it")
	b.AwaitGone("the operator's")
	w.Berth("cluster", "restore", "web", "--from", saved)
	w.Berth("cluster", "delete", "web")
}
