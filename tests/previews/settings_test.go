//go:build linux

package previews

import (
	"encoding/json"
	"fmt"
	"maps"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

func TestSettings(t *testing.T) {
	t.Parallel()
	const listed = "{apiVersion: v1, kind: ConfigMap, metadata: {name: listed}}"
	d := rig.NewHost(t).Serve(fmt.Sprintf("clusters: [{name: listed, manifests: [%q]}]", listed))
	d.Berth("cluster", "start", "listed", "--wait")
	d.Reach("listed").Kubectl("get", "configmap", "listed")
	d.Berth("cluster", "delete", "listed")

	t.Log("what is wrong is refused before there is a cluster")
	for flags, words := range map[string]string{
		"--feature-gates KubeletInUserNamespace":    "choose from",
		"--admission-plugins NodeRestriction=false": "choose from",
		"--memory 1Mi":  "512Mi",
		"--label a=b=c": "label",
		"--local-nodes 1 --owner did:web:a.example.org": "root on the host",
		"--from nowhere": "not found",
		"--manifests " + d.File("{apiVersion: v1, kind: Pod, metadata: {name: a}, spek: {}}"): "spek",
		"--manifests " + d.File("{apiVersion: a.test/v1, kind: Odd, metadata: {name: a}}"):    "no such kind",
	} {
		d.BerthFails("cluster create web "+flags, words)
	}

	manifests := d.File("\ufeffapiVersion: v1\r\nkind: ConfigMap\r\nmetadata: {name: first, namespace: shop}\r\n---\r\napiVersion: v1\r\nkind: Namespace\r\nmetadata: {name: shop}\r\n")
	var made api.Cluster
	rig.Check(t, json.Unmarshal([]byte(d.Berth("cluster", "create", "web", "--manifests", manifests, "--label", "pr=7", "--wait", "-o", "json")), &made))
	c := d.Reach("web")
	c.Kubectl("get", "configmap", "first", "--namespace", "shop")
	if with, without := d.Berth("cluster", "list", "-l", "pr=7"), d.Berth("cluster", "list", "-l", "pr=8"); !strings.Contains(with, made.Status.URL) || strings.Contains(without, "web") {
		t.Errorf("the lists are\n%s%s", with, without)
	}

	t.Log("Kubernetes starts with every feature that is offered")
	all := func(features map[string]api.Feature) string {
		return strings.Join(slices.Sorted(maps.Keys(features)), ",")
	}
	d.Berth("cluster", "set", "web", "--feature-gates", all(api.FeatureGates()), "--api-groups", all(api.APIGroups()),
		"--admission-plugins", all(api.AdmissionPlugins()), "--publish-issuer", "--storage", "64MiB", "--wait")
	rig.Contains(t, c.Kubectl("api-versions"), "resource.k8s.io/v1beta2")
	c.Kubectl("create", "deployment", "web", "--image=web:1")
	c.AwaitKubectl("Always", "get", "pods", "-o", "jsonpath={.items[*].spec.containers[0].imagePullPolicy}")

	t.Log("its issuer's documents need no credential, and all else does")
	published := d.Object("web").Status.Issuer
	for path, words := range map[string]string{"/.well-known/openid-configuration": `"issuer":"` + published, "/openid/v1/jwks": `"keys"`, "/api": "Unauthorized"} {
		rig.Contains(t, d.Output(d.Command("curl", "--silent", "--insecure", published+path)), words)
	}
	c.AwaitKubectl("", "get", "--raw", "/api")
	rig.Eventually(t, func() error {
		metrics := d.Admin().Kubectl("get", "--raw", "/metrics")
		if !strings.Contains(metrics, `berth_cluster_pods_pending{name="web",namespace="`+made.Namespace+`"} 1`) || !strings.Contains(metrics, "berth_cluster_memory_bytes") {
			return fmt.Errorf("the metrics are\n%s", metrics)
		}
		return nil
	})
}

func TestTokenHasOnlyItsOwnClusters(t *testing.T) {
	t.Parallel()
	d := rig.NewHost(t).Serve("")
	d.Berth("cluster", "create", "theirs")
	var token api.Token
	rig.Check(t, json.Unmarshal([]byte(d.Berth("token", "create", "ci", "-o", "json")), &token))
	ci := func(line string) *exec.Cmd {
		cmd := d.Command(rig.Binary(), strings.Fields(line)...)
		cmd.Env = append(cmd.Env, "BERTH_TOKEN="+token.Token)
		return cmd
	}
	d.Output(ci("cluster create mine --wait"))
	d.Output(ci("cluster backup mine --to " + filepath.Join(t.TempDir(), "backup")))
	d.Output(ci("cluster logs mine apiserver"))
	d.Output(ci("cluster get mine"))
	mine := &rig.Cluster{Host: d.Host, Name: "mine", Kubeconfig: d.File(d.Output(ci("cluster kubeconfig mine --ttl 0")))}
	mine.Kubectl("get", "namespaces")
	if list := d.Output(ci("cluster list")); strings.Contains(list, "theirs") || !strings.Contains(list, "mine") {
		t.Errorf("it sees\n%s", list)
	}
	for line, words := range map[string]string{
		"cluster kubeconfig theirs":                        "not found",
		"cluster create copy --from theirs":                "not found",
		"cluster create root --local-nodes 1":              "root on the host",
		"cluster set mine --local-nodes 1":                 "root on the host",
		"cluster set mine --memory 64Gi":                   "only the operator",
		"cluster set mine --label " + api.TokenLabel + "-": "only the clusters",
		"node token mine":                                  "admin's kubeconfig",
		"token create":                                     "admin's kubeconfig",
	} {
		d.Fails(ci(line), words)
	}
	t.Log("the command line is not what holds it back")
	cfg, object := d.Admin().Config(), "/apis/"+api.Group+"/"+api.Version+"/namespaces/"+api.OperatorNamespace+"/clusters"
	for _, path := range []string{object, object + "/theirs", api.RoutePrefix + "/status", api.RoutePrefix + "/namespaces/" + api.OperatorNamespace + "/clusters/theirs/backup", "/metrics"} {
		header := d.File("Authorization: Bearer " + token.Token)
		rig.Contains(t, d.Output(d.Command("curl", "--silent", "--insecure", "--header", "@"+header, cfg.Host+path)), "Forbidden")
	}
	d.Berth("token", "revoke", token.ID)
	d.Fails(ci("cluster list"), "revoked")
	mine.AwaitKubectl("!", "get", "namespaces")
}

// bao runs a line in which $bao is a client of a cluster's vault.
func bao(d *rig.Daemon, cluster, line string) string {
	const setUp = `eval "$("$0" cluster vault "$1" --dir ~/"$1" | sed 's/BAO_\(.*\)/& VAULT_\1/')"; bao="$2"; `
	return d.Output(d.Command("sh", "-ec", setUp+line, rig.Binary(), cluster, rig.BaoProgram(d.T)))
}

func TestCopiesHaveTheirOwnKeys(t *testing.T) {
	t.Parallel()
	d := rig.NewHost(t).Serve(fmt.Sprintf("vault: {program: %q}", rig.BaoProgram(t)))
	c := d.Create("web", "--vault")
	bao(d, "web", "for v in one two three; do $bao kv put secret/default/db password=$v; done; $bao kv delete -versions=2 secret/default/db")
	c.Kubectl("create", "secret", "generic", "plain", "--from-literal=a=b")
	c.ApplyFlow("{apiVersion: v1, kind: Secret, type: kubernetes.io/service-account-token, metadata: {name: token, annotations: {kubernetes.io/service-account.name: default}}}")
	tokenOf := []string{"get", "secret", "token", "-o", "go-template={{base64decode .data.token}}"}
	c.AwaitKubectl("ey", tokenOf...)
	file := filepath.Join(t.TempDir(), "web.berth")
	d.Berth("cluster", "backup", "web", "--to", file)
	d.Berth("cluster", "create", "clone", "--from", "web", "--wait")
	d.Berth("cluster", "restore", "copy", "--from", file, "--wait")
	d.Berth("cluster", "restore", "twin", "--from", file, "--keep-keys", "--wait")
	sealed := func(name string) string {
		var sum string
		db := d.Database("cluster_" + d.Object(name).Status.Instance + "_vault")
		defer db.Close(t.Context())
		rig.Check(t, db.QueryRow(t.Context(), `SELECT string_agg(key, '' ORDER BY key) FROM kv WHERE path LIKE '/logical/%'`).Scan(&sum))
		return sum
	}
	for name, same := range map[string]bool{"clone": false, "copy": false, "twin": true} {
		other := d.Reach(name)
		rig.Contains(t, other.Kubectl("get", "secret", "plain", "-o", "jsonpath={.data.a}"), "Yg==")
		rig.Contains(t, other.Kubectl("get", "configmap", "kube-root-ca.crt", "-o", `jsonpath={.data.ca\.crt}`), string(other.Config().CAData))
		other.AwaitKubectl("ey", tokenOf...)
		cfg := c.Config()
		cfg.CertData, cfg.KeyData, cfg.BearerToken = nil, nil, other.Kubectl(tokenOf...)
		if takes := statusOf(c, cfg) == 200; takes != same || (sealed(name) == sealed("web")) != same {
			t.Errorf("the original takes the token of %s: %t; their vaults are sealed alike: %t", name, takes, sealed(name) == sealed("web"))
		}
		rig.Contains(t, bao(d, name, "$bao kv get -version=1 secret/default/db; $bao kv undelete -versions=2 secret/default/db; $bao kv get -version=2 secret/default/db; $bao kv get secret/default/db"),
			"one", "two", "three")
	}

	t.Log("a ServiceAccount reads the folder that a Role opens")
	read := func() string {
		header := d.File("X-Vault-Token: " + c.Kubectl(tokenOf...))
		return d.Output(d.Command("curl", "--silent", "--insecure", "--header", "@"+header, c.Config().Host+"/v1/secret/data/default/db"))
	}
	rig.Contains(t, read(), "permission denied")
	c.ApplyFlow("{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: vault}, rules: [{apiGroups: [" + api.Group + "], resources: [vaultsecrets], verbs: [get]}]}")
	c.Kubectl("create", "rolebinding", "vault", "--role=vault", "--serviceaccount=default:default")
	rig.Eventually(t, func() error {
		if got := read(); !strings.Contains(got, "three") {
			return fmt.Errorf("it gets %s", got)
		}
		return nil
	})

	t.Log("a copy goes back to the same backup, and keeps its own keys")
	restored := d.Reach("copy")
	restored.Kubectl("delete", "secret", "plain")
	d.Berth("cluster", "restore", "copy", "--from", file, "--wait")
	restored.Kubectl("get", "secret", "plain")
	d.BerthFails("cluster restore clone --from "+file, "another one")
}
