//go:build linux

package formats

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/berth/berth/tests/internal/rig"
)

func open(t *testing.T, set string) {
	text, err := os.ReadFile(filepath.Join(set, factsFile))
	rig.Check(t, err)
	var known facts
	rig.Check(t, json.Unmarshal(text, &known))
	h := rig.NewHost(t).WithBlankImage()

	t.Log("the backup, on a new appliance")
	d := h.Serve("")
	d.Berth("cluster", "restore", "web", "--from", filepath.Join(set, backupFile), "--wait")
	known.checkCluster(d)
	d.Berth("cluster", "delete", "web", "--wait", "--yes")

	t.Log("the state directory, with its databases loaded into that appliance's server")
	withPostgres(d, `zcat "$1" | psql --quiet --no-psqlrc --set ON_ERROR_STOP=1`, filepath.Join(set, dumpFile))
	d.Stop()
	h.Output(h.Command("tar", "--extract", "--file", filepath.Join(set, stateFile), "--directory", h.State))
	d = h.Serve("")
	d.Berth("cluster", "start", "web", "--wait")
	known.checkCluster(d)
	if status := d.Object("web").Status; status.Instance != known.Instance || status.URL != known.URL {
		t.Errorf("the cluster is %s at %s, and was %s at %s", status.Instance, status.URL, known.Instance, known.URL)
	}
	rig.Contains(t, d.Berth("cluster", "images", "web"), imageName)
	d.Berth("cluster", "create", "refused", "--owner", deniedOwner)
	d.BerthFails("cluster kubeconfig refused", "revoked")

	d.Berth("market", "up", "--wait")
	if authority, apps := market(d, "network.caBundle"), market(d, "apps[*].did"); authority != known.MarketAuthority || apps != known.MarketApps {
		t.Errorf("the market has the accounts %s and had %s, or has another authority", apps, known.MarketApps)
	}
}

// checkCluster uses the credentials that were issued before the set was saved.
func (f facts) checkCluster(d *rig.Daemon) {
	d.T.Helper()
	server := "--server=" + d.Object("web").Status.URL
	kept, revoked := &rig.Cluster{Host: d.Host, Kubeconfig: d.File(f.Kubeconfig)}, &rig.Cluster{Host: d.Host, Kubeconfig: d.File(f.Revoked)}
	rig.Contains(d.T, kept.Kubectl(server, "get", "configmap/kept", "secret/kept", "-o", "jsonpath={.items[*].data.word}"), "plain c2VhbGVk")
	revoked.Fails(revoked.KubectlCommand(server, "get", "--raw", "/version"), "revoked")
	review := d.File(`{"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": {"token": "` + f.Token + `"}}`)
	rig.Contains(d.T, kept.Kubectl(server, "create", "-f", review, "-o", "jsonpath={.status.user.username}"), "system:serviceaccount:default:default")
	kept.Kubectl(server, "create", "configmap", "new")
	rig.Contains(d.T, kept.Kubectl(server, "get", "--raw", "/version"), `"v`+cmp.Or(f.Version, "1.34.3"))
	if f.Volume != "" {
		rig.Contains(d.T, d.Output(d.Command("head", "--bytes=64", f.disk(d))), volumeWord)
		awaitVolume(d, f.Volume)
	}
}

func awaitVolume(d *rig.Daemon, name string) {
	d.T.Helper()
	rig.Eventually(d.T, func() error {
		if all := d.Object("web").Status.Volumes; len(all) != 1 || all[0].Name != name || all[0].Problem != "" || all[0].Kept {
			return fmt.Errorf("the volumes are %#v", all)
		}
		return nil
	})
}
