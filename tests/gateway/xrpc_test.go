//go:build linux

package gateway

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/bluesky-social/indigo/atproto/atcrypto"
	"github.com/bluesky-social/indigo/atproto/auth"
	"github.com/bluesky-social/indigo/atproto/syntax"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
	"github.com/berth/berth/tests/interop/peer"
)

type phase struct{ Phase string }

type listed struct {
	Name, Phase, Instance, Server, Version, ExpiresAt, NodesMessage string
	Running, Sleeping                                               bool
	StoredBytes                                                     int64
}

type issued struct{ Kubeconfig, Instance, Serial string }

func (x *xrpc) list(account peer.Account) []listed {
	x.T.Helper()
	return call[struct{ Clusters []listed }](x, account, "listClusters", nil).Clusters
}

// await returns an account's cluster once look is content with it.
func (x *xrpc) await(account peer.Account, name string, look func(listed) bool) (found listed) {
	x.T.Helper()
	rig.Eventually(x.T, func() error {
		found = listed{}
		for _, c := range x.list(account) {
			if c.Name == name {
				found = c
			}
		}
		if !look(found) {
			return fmt.Errorf("cluster %s is %+v", name, found)
		}
		return nil
	})
	return found
}

func (x *xrpc) kubeconfig(account peer.Account, input fields) (*rig.Cluster, issued) {
	x.T.Helper()
	got := call[issued](x, account, "getKubeconfig", input)
	return &rig.Cluster{Host: x.Host, Kubeconfig: x.File(got.Kubeconfig)}, got
}

func ready(c listed) bool { return c.Phase == "Ready" }

func named(name string) fields { return fields{"name": name} }

func configMap(name, value string) fields {
	return fields{"apiVersion": "v1", "kind": "ConfigMap", "metadata": named(name), "data": fields{"key": value}}
}

func job(name, image string, args ...string) fields {
	pod := fields{"restartPolicy": "Never", "containers": []fields{{"name": "main", "image": image, "args": args}}}
	return fields{"apiVersion": "batch/v1", "kind": "Job", "metadata": named(name), "spec": fields{"template": fields{"spec": pod}}}
}

// aboutWeb has, for each method that names an existing cluster, an input about the cluster web.
func aboutWeb() map[string]fields {
	return map[string]fields{
		"controlPlaneUp": named("web"), "controlPlaneDown": named("web"), "deleteCluster": named("web"), "listKubeconfigs": named("web"),
		"revokeKubeconfig": {"name": "web", "serial": "ab"}, "revokeIdentity": named("web"), "setPublishInfra": {"name": "web", "publish": true},
		"kubectlApplyServerSide": {"cluster": "web", "manifest": configMap("a", "b")}, "getJob": {"cluster": "web", "namespace": "default", "name": "a"},
		"deleteVolume": {"cluster": "web", "name": "pvc-1"},
	}
}

// The steps build on each other, since each start of a cluster is dear.
func TestXRPC(t *testing.T) {
	x := newWorld(rig.NewHost(t).WithBlankImage(), "quota: {clustersPerAccount: 2, storedPerAccount: 4Mi}", "network: {ports: 20000-20003}").client()
	expiring := x.token(x.alice, audience, "listClusters", 2*time.Second)
	events, _ := x.subscribe(x.alice, "")
	others, _ := x.subscribe(x.bob, "")
	for _, step := range []func(){
		x.admission, func() { x.creation(events) }, x.isolation, x.kubeconfigs, x.applying, x.storage, x.sleeping,
		func() { x.tokens(expiring) }, x.unreadable, func() { x.renting(events) }, func() { x.revocation(events) }, func() { x.limits(others) },
	} {
		step()
	}
}

func (x *xrpc) admission() {
	if got := x.list(x.carol); len(got) != 0 {
		x.T.Errorf("a new account has %v", got)
	}
	for _, method := range []string{"createCluster", "getKubeconfig"} {
		x.refused(x.carol, method, named("web"), "403 Forbidden: vouch")
	}
	for _, input := range []fields{
		{}, named("Web"), named(strings.Repeat("a", 64)), {"name": 7}, {"name": "web", "version": "1.32"}, {"name": "web", "version": "1.99.0"},
		{"name": "web", "minNodes": 11}, {"name": "web", "ttlSeconds": 59},
	} {
		x.refused(x.alice, "createCluster", input, "400 InvalidRequest")
	}
	x.refused(x.alice, "createCluster", fields{"name": "web", "more": strings.Repeat("x", 64<<10)}, "400 InvalidRequest: 65536 bytes")
}

func (x *xrpc) creation(events *stream) {
	if first := events.next(); first["name"] != "SnapshotComplete" {
		x.T.Errorf("an empty snapshot starts with %v", first)
	}
	offered := call[api.KubernetesVersionList](x, x.alice, "listVersions", nil).Items
	if len(offered) == 0 || slices.ContainsFunc(offered, func(v api.KubernetesVersion) bool { return v.Source == api.VersionDownloadable }) {
		x.T.Errorf("the versions are %+v", offered)
	}
	for range 2 {
		if got := call[phase](x, x.alice, "createCluster", fields{"name": "web", "version": "1.37", "ttlSeconds": 7200, "minNodes": 0}); got.Phase != "Initializing" {
			x.T.Errorf("a new cluster is %s", got.Phase)
		}
	}
	x.refused(x.alice, "controlPlaneUp", named("web"), "429 ClusterInitializing")
	x.refused(x.alice, "getKubeconfig", named("web"), "429 ClusterInitializing")
	x.refused(x.alice, "getKubeconfig", named("cold"), "409 ClusterNotRunning")
	x.refused(x.alice, "getJob", fields{"cluster": "cold", "namespace": "default", "name": "a"}, "409 ClusterNotRunning")
	x.refused(x.alice, "deleteVolume", fields{"cluster": "cold", "name": ".."}, "404 VolumeNotFound")
	x.refused(x.alice, "createCluster", named("third"), "403 QuotaExceeded: 2 clusters")
	events.until(fields{"$type": "#cluster", "name": "web", "phase": "Ready"})
	events.until(fields{"$type": "#member", "cluster": "web", "phase": "Ready"})
	got := x.list(x.alice)
	if len(got) != 2 || got[0].Phase != "Unavailable" || got[0].Running || !got[1].Running || got[1].Server == "" || got[1].ExpiresAt == "" || got[1].Version != offered[0].Version {
		x.T.Errorf("the clusters are %+v", got)
	}
	one, _ := x.subscribe(x.alice, "?name=cold")
	for _, frame := range one.until(named("SnapshotComplete")) {
		if frame["name"] == "web" || frame["cluster"] == "web" || frame["$type"] != "#info" && frame["snapshot"] != true {
			x.T.Errorf("the snapshot of cold has %v", frame)
		}
	}
}

func (x *xrpc) isolation() {
	for method, input := range aboutWeb() {
		x.refused(x.bob, method, input, "404 ClusterNotFound: no cluster web")
	}
	if _, status := x.subscribe(x.bob, "?name=web"); status != http.StatusNotFound || len(x.list(x.bob)) != 0 {
		x.T.Errorf("another account's stream gives %d, and its list %v", status, x.list(x.bob))
	}
	x.refused(x.bob, "revokeIdentity", fields{"did": x.alice.DID}, "403 Forbidden")
	// The same name is another cluster.
	x.refused(x.bob, "getKubeconfig", named("web"), "409 ClusterNotRunning")
	if own := x.await(x.bob, "web", func(c listed) bool { return c.Instance != "" }); own.Instance == x.list(x.alice)[1].Instance {
		x.T.Errorf("two accounts share %+v", own)
	}
	x.refused(x.bob, "createCluster", named("fourth"), "503 ClusterUnavailable: ports for 3 clusters")
}

func (x *xrpc) kubeconfigs() {
	for _, input := range []fields{{"ttlSeconds": 59}, {"ttlSeconds": 86401}, {"ttlSeconds": -1}, {"ttlSeconds": 60, "noExpiry": true}} {
		input["name"] = "web"
		x.refused(x.alice, "getKubeconfig", input, "400 InvalidRequest")
	}
	first, revoked := x.kubeconfig(x.alice, named("web"))
	second, _ := x.kubeconfig(x.alice, fields{"name": "web", "noExpiry": true})
	if got := first.Kubectl("auth", "whoami"); !strings.Contains(got, x.alice.DID) {
		x.T.Errorf("the kubeconfig is that of %s", got)
	}
	if r := x.try(x.alice, "getKubeconfig", fields{"name": "web", "ttlSeconds": 60}, true); r.Headers["cache-control"] != "no-store" {
		x.T.Errorf("a kubeconfig comes with %v", r.Headers)
	}
	for range 2 {
		call[fields](x, x.alice, "revokeKubeconfig", fields{"name": "web", "serial": revoked.Serial})
	}
	x.refused(x.alice, "revokeKubeconfig", fields{"name": "web", "serial": "ab"}, "404 KubeconfigNotFound")
	x.Fails(first.KubectlCommand("get", "--raw", "/version"), "revoked")
	second.Kubectl("get", "--raw", "/version")
	records := call[struct {
		Kubeconfigs []struct {
			CreatedAt, NotAfter time.Time
			NoExpiry, Revoked   bool
		}
	}](x, x.alice, "listKubeconfigs", named("web")).Kubeconfigs
	if len(records) != 3 || !records[0].Revoked || records[0].NotAfter.Sub(records[0].CreatedAt) != 8*time.Hour || !records[1].NoExpiry || records[1].Revoked {
		x.T.Errorf("the records are %+v", records)
	}
}

func (x *xrpc) applying() {
	type applied struct {
		Namespace, UID string
		DryRun         bool
		Object         struct{ Data struct{ Key string } }
	}
	apply := func(input fields) applied {
		input["cluster"] = "web"
		return call[applied](x, x.alice, "kubectlApplyServerSide", input)
	}
	if got := apply(fields{"manifest": configMap("notes", "one")}); got.Namespace != "default" || got.UID == "" || got.Object.Data.Key != "one" {
		x.T.Errorf("applied %+v", got)
	}
	if got := apply(fields{"manifest": configMap("notes", "dry"), "dryRun": true}); !got.DryRun || got.Object.Data.Key != "dry" {
		x.T.Errorf("a dry run gives %+v", got)
	}
	apply(fields{"manifest": configMap("notes", "one"), "fieldManager": "second"}) // it would conflict had the dry run been stored
	namespace := fields{"apiVersion": "v1", "kind": "Namespace", "metadata": named("team")}
	apply(fields{"manifest": namespace})
	for want, input := range map[string]fields{
		"409 ApplyConflict: .data.key":      {"manifest": configMap("notes", "two"), "fieldManager": "third"},
		"400 KindNotFound: Widget":          {"manifest": fields{"apiVersion": "example.org/v1", "kind": "Widget", "metadata": named("a")}},
		"404 KubernetesError: \"nowhere\"":  {"manifest": configMap("a", "b"), "namespace": "nowhere"},
		"403 KubernetesError: only Berth":   {"manifest": fields{"apiVersion": "v1", "kind": "Secret", "metadata": named("a")}, "namespace": "users"},
		"400 InvalidRequest: no namespace":  {"manifest": namespace, "namespace": "default"},
		"400 InvalidRequest: agree":         {"manifest": configMap("a", "b"), "name": "c"},
		"400 InvalidRequest: one by one":    {"manifest": fields{"apiVersion": "v1", "kind": "List"}},
		"400 InvalidRequest: at most 11141": {"manifest": configMap("a", strings.Repeat("x", 1100<<10))},
	} {
		input["cluster"] = "web"
		x.refused(x.alice, "kubectlApplyServerSide", input, want)
	}
	if got := apply(fields{"manifest": configMap("notes", "two"), "fieldManager": "third", "force": true}); got.Object.Data.Key != "two" {
		x.T.Errorf("force gives %+v", got)
	}
	x.refused(x.alice, "getJob", fields{"cluster": "web", "namespace": "default", "name": "a"}, "404 ObjectNotFound")
	x.refused(x.alice, "getJob", fields{"cluster": "web", "namespace": "default", "name": "a", "tailLines": 5001}, "400 InvalidRequest")
}

func (x *xrpc) storage() {
	big := func(i int) fields {
		return fields{"cluster": "web", "manifest": configMap(fmt.Sprint("big", i), strings.Repeat("x", 900<<10))}
	}
	for i := range 4 {
		call[fields](x, x.alice, "kubectlApplyServerSide", big(i))
	}
	x.refused(x.alice, "kubectlApplyServerSide", big(4), "500 KubernetesError: quota")
	x.await(x.alice, "web", func(c listed) bool { return c.StoredBytes > 4*900<<10 })
	c, _ := x.kubeconfig(x.alice, named("web"))
	c.Kubectl("delete", "configmap", "big0", "big1")
	call[fields](x, x.alice, "kubectlApplyServerSide", big(4))
}

func (x *xrpc) sleeping() {
	x.Berth("cluster", "sleep", "web", "--owner", x.alice.DID, "--wait")
	for _, method := range []string{"createCluster", "controlPlaneUp"} {
		if got := call[phase](x, x.alice, method, named("web")); got.Phase != "Ready" {
			x.T.Errorf("%s of a sleeping cluster gives %s", method, got.Phase)
		}
	}
	x.kubeconfig(x.alice, named("web"))
	if got := x.list(x.alice)[1]; got.Phase != "Ready" || !got.Sleeping {
		x.T.Errorf("a sleeping cluster is %+v", got)
	}
	x.refused(x.alice, "getJob", fields{"cluster": "web", "namespace": "default", "name": "a"}, "404 ObjectNotFound")
	x.await(x.alice, "web", func(c listed) bool { return ready(c) && !c.Sleeping })
}

func (x *xrpc) forge(issuer string) string {
	key, err := atcrypto.GeneratePrivateKeyK256()
	rig.Check(x.T, err)
	token, err := auth.SignServiceAuth(syntax.DID(issuer), audience, time.Minute, new(syntax.NSID(nsid("listClusters"))), key)
	rig.Check(x.T, err)
	return token
}

func (x *xrpc) tokens(expired string) {
	with := func(token string) result { return x.send(fields{"nsid": nsid("listClusters"), "token": token}) }
	rig.Eventually(x.T, func() error {
		if r := with(expired); r.Status == http.StatusOK {
			return fmt.Errorf("a token of 2 seconds still gives %+v", r)
		}
		return nil
	})
	for want, token := range map[string]string{
		"has expired":        expired,
		"send a service":     "",
		"longer than 5m":     x.token(x.alice, audience, "listClusters", 6*time.Minute),
		"not valid now for":  x.token(x.alice, audience, "deleteCluster", time.Minute),
		"is not for":         x.token(x.alice, "did:web:other.test", "listClusters", time.Minute),
		"not its issuer's":   x.forge(x.alice.DID),
		"cannot be resolved": x.forge("did:plc:" + strings.Repeat("a", 24)),
	} {
		x.expect(with(token), "401 Unauthorized: "+want)
	}
	if r := with(x.token(x.alice, audience, "listClusters", 5*time.Minute)); r.Status != http.StatusOK {
		x.T.Errorf("a token of 5 minutes gives %+v", r)
	}
	x.expect(with(x.forge("did:web:down.test")), "503 ClusterUnavailable")
}

func (x *xrpc) unreadable() {
	db := x.Database("berth_" + x.Status.Appliance)
	defer db.Close(context.Background())
	rename := func(from, to string) {
		_, err := db.Exec(x.T.Context(), "ALTER TABLE "+from+" RENAME TO "+to)
		rig.Check(x.T, err)
	}
	rename("denies", "lost")
	for _, method := range []string{"createCluster", "getKubeconfig", "controlPlaneUp"} {
		x.refused(x.bob, method, named("new"), "503 ClusterUnavailable")
	}
	rename("lost", "denies")
	if got := x.list(x.bob); len(got) != 1 {
		x.T.Errorf("without the deny record, the clusters became %+v", got)
	}
}

// renting goes as far as the boot, which a blank image never finishes.
func (x *xrpc) renting(events *stream) {
	x.sell("quota: {clustersPerAccount: 2}")
	call[fields](x, x.alice, "setPublishInfra", fields{"name": "web", "publish": true})
	call[fields](x, x.alice, "kubectlApplyServerSide", fields{"cluster": "web", "manifest": job("once", "example.test/none:1")})
	x.await(x.alice, "web", func(c listed) bool { return strings.Contains(c.NodesMessage, "sign in") })
	vouch(x.Host, x.alice, x.operator.DID)
	x.signIn(x.alice)
	frames := events.until(fields{"$type": "#nodeClaim", "phase": "Provisioning", "bidder": x.operator.DID})
	node := frames[len(frames)-1]["name"].(string)
	if got := admin(x.Host, "get", "computecontracts", "-A", "-o", "jsonpath={.items[*].status.contract.accept.uri}"); !strings.HasPrefix(got, "at://"+x.alice.DID+"/") {
		x.T.Errorf("the node's accept is %q, which is not in its owner's repo", got)
	}
	waiting := call[struct {
		Phase string
		Pods  []struct{ Containers []struct{ State string } }
	}](x, x.alice, "getJob", fields{"cluster": "web", "namespace": "default", "name": "once", "tailLines": 5})
	if waiting.Phase != "Pending" || len(waiting.Pods) != 1 || waiting.Pods[0].Containers[0].State != "Waiting" {
		x.T.Errorf("a Job without a node is %+v", waiting)
	}
	awaitPublished := func(words ...string) {
		rig.Eventually(x.T, func() error {
			var page struct{ Records []struct{ Value fields } }
			err := x.alice.API.Get(x.T.Context(), "com.atproto.repo.listRecords", fields{"repo": x.alice.DID, "collection": "computer.socialweb.infra"}, &page)
			if text := fmt.Sprint(page); err != nil || slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(text, word) }) {
				return fmt.Errorf("the published nodes are %s, want %q: %v", text, words, err) //nolint:errorlint // it may be nil
			}
			return nil
		})
	}
	awaitPublished("vmName:"+node, "winner:"+x.operator.DID)
	call[fields](x, x.alice, "setPublishInfra", fields{"name": "web", "publish": false})
	awaitPublished("{[]}")
	if got := x.Berth("market", "trust", "list"); strings.Contains(got, api.Namespace(x.alice.DID)) {
		x.T.Errorf("the operator's commands reach a tenant's grant:\n%s", got)
	}
	// The grant outlives the daemon, and then releases the guest.
	x.Kill()
	x.Daemon = x.Serve("")
	awaitGateway(x.Host, "default", "gateway", api.GatewayReady, "")
	rig.Eventually(x.T, func() error {
		if r := x.try(x.alice, "controlPlaneDown", named("web"), true); r.Status != http.StatusOK {
			return fmt.Errorf("after a restart: %+v", r)
		}
		return nil
	})
	x.AwaitMarket(rig.Market.Idle)
	again, _ := x.subscribe(x.alice, "")
	*events = *again
}

func (x *xrpc) revocation(events *stream) {
	awaitText(x.Host, "the cluster is stopped", "cluster", "get", "web", "--owner", x.alice.DID)
	before := x.list(x.alice)[1]
	owners := func() int {
		return x.Count("cluster_"+before.Instance, `SELECT count(*) FROM (SELECT DISTINCT ON (name) deleted FROM kine
			WHERE name LIKE '/registry/serviceaccounts/users/did-%' ORDER BY name, id DESC) AS head WHERE deleted = 0`)
	}
	got := call[struct {
		Revoked []struct{ Name, State string }
	}](x, x.alice, "revokeIdentity", fields{"did": x.alice.DID, "name": "web"}).Revoked
	if len(got) != 1 || got[0].State != "RevocationPending" || owners() != 1 {
		x.T.Errorf("the revocation of a stopped cluster is %+v, with %d accounts of its owner", got, owners())
	}
	for method, input := range aboutWeb() {
		if method == "controlPlaneUp" || method == "setPublishInfra" || input["cluster"] != nil {
			x.refused(x.alice, method, input, "403 IdentityRevoked")
		}
	}
	x.refused(x.alice, "createCluster", named("cold"), "403 IdentityRevoked")
	x.refused(x.alice, "getKubeconfig", named("new"), "403 IdentityRevoked")
	x.Berth("cluster", "start", "web", "--owner", x.alice.DID, "--wait")
	if owners() != 0 {
		x.T.Error("the cluster serves again, and has its revoked owner's ServiceAccount")
	}

	// A finalizer of the test's keeps the cluster Draining.
	hold := func(finalizers string) {
		admin(x.Host, "patch", "cluster", "web", "-n", api.Namespace(x.bob.DID), "--type=json", "-p", finalizers)
	}
	hold(`[{"op": "add", "path": "/metadata/finalizers/0", "value": "berth.test/hold"}]`)
	for _, owner := range []peer.Account{x.alice, x.bob} {
		if got := call[phase](x, owner, "deleteCluster", named("web")); got.Phase != "Draining" {
			x.T.Errorf("a deleted cluster is %s", got.Phase)
		}
	}
	for _, method := range []string{"createCluster", "controlPlaneUp", "getKubeconfig"} {
		x.refused(x.bob, method, named("web"), "409 ClusterDraining")
	}
	hold(`[{"op": "remove", "path": "/metadata/finalizers/0"}]`)
	events.until(fields{"$type": "#cluster", "name": "web", "deleted": true})
}

func (x *xrpc) limits(before *stream) {
	// This stream of bob's saw all that alice did until the restart, if it could.
	for _, message, err := before.conn.ReadMessage(); err == nil; _, message, err = before.conn.ReadMessage() {
		if text := string(message); strings.Contains(text, "cold") || strings.Contains(text, "nodeClaim") || strings.Contains(text, "Ready") {
			x.T.Errorf("another account's stream has %q", text)
		}
	}
	for i := 1; i <= 9; i++ {
		if _, status := x.subscribe(x.carol, ""); (status == http.StatusTooManyRequests) != (i == 9) {
			x.T.Errorf("stream %d gives %d", i, status)
		}
	}
	token, last := x.token(x.carol, audience, "getKubeconfig", time.Minute), result{}
	for i := 0; i < 2000 && last.Status != http.StatusTooManyRequests; i++ {
		last = x.send(fields{"nsid": nsid("getKubeconfig"), "token": token, "input": fields{"ttlSeconds": 1}})
	}
	x.expect(last, "429 RateLimitExceeded")

	admin(x.Host, "delete", "gateway", "gateway", "--timeout=4m")
	own := "berth_" + x.Status.Appliance
	if left := admin(x.Host, "get", "clusters,marketrequesters,computecontracts", "-A", "-o", "name"); left != "" ||
		x.Count(own, `SELECT (SELECT count(*) FROM secrets WHERE path LIKE 'gateways/%') + (SELECT count(*) FROM tokens) + (SELECT count(*) FROM accounts)`) != 0 {
		x.T.Errorf("a deleted gateway left secrets, records or these objects:\n%s", left)
	}
}
