//go:build linux

package e2e

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"k8s.io/client-go/rest"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

// loseFinalizer deletes a Cluster and takes its finalizer away, while a request in flight holds the teardown up.
func loseFinalizer(d *rig.Daemon, cluster *rig.Cluster) {
	d.T.Helper()
	client, err := rest.HTTPClientFor(cluster.Config())
	rig.Check(d.T, err)
	body, feed := io.Pipe()
	defer feed.Close()
	go func() {
		if answer, err := client.Post(cluster.Config().Host+"/api/v1/namespaces/default/configmaps", "application/json", body); err == nil {
			answer.Body.Close()
		}
	}()
	// This is more than the connection's window, so it returns only once the front passes the request on.
	_, err = feed.Write([]byte(strings.Repeat(" ", 2<<20)))
	rig.Check(d.T, err)
	admin := d.Admin().Client().RESTClient()
	path := "/apis/" + api.Group + "/" + api.Version + "/namespaces/default/clusters/" + cluster.Name
	rig.Check(d.T, admin.Delete().AbsPath(path).Do(d.T.Context()).Error())
	rig.Check(d.T, admin.Verb(http.MethodPatch).AbsPath(path).SetHeader("Content-Type", "application/merge-patch+json").
		Body([]byte(`{"metadata": {"finalizers": null}}`)).Do(d.T.Context()).Error())
}

func TestALostClusterCanBeRecovered(t *testing.T) {
	d := serve(t, "")
	web, revoked := d.Create("web", "--delete-after", "9h", "--sleep-after", "8h"), d.Reach("web")
	web.Kubectl("create", "secret", "generic", "kept", "--from-literal", "a=b")
	revokeKubeconfig(revoked)
	before := d.Object("web")
	awaitAlert := func() {
		t.Helper()
		rig.Eventually(t, func() error {
			if status := d.Berth("status"); !strings.Contains(status, "berth cluster recover "+before.Status.Instance) {
				return fmt.Errorf("the status is %s", status)
			}
			return nil
		})
	}

	t.Log("its data is kept and listed, also by the next daemon")
	loseFinalizer(d, web)
	awaitAlert()
	d.Reexecute()
	rig.Contains(t, d.Berth("cluster", "orphans"), "web", before.Status.Instance)
	hasOnly(d, 1)

	t.Log("it comes back beside a namesake, with its address, its Secret and its revocation")
	d.Admin().Apply(coldCluster("web", ""))
	d.BerthFails("cluster recover web", "--as")
	d.BerthFails("cluster recover typo", "berth cluster orphans")
	rig.Contains(t, d.Berth("cluster", "recover", "web", "--as", "back", "--wait"), "Ready at "+before.Status.URL)
	rig.Contains(t, web.Kubectl("get", "secret", "kept", "-o", "yaml"), "a: Yg==")
	isRevoked(revoked)
	if back := d.Object("back"); back.Spec.DeleteAfter != nil || back.Spec.SleepAfter == nil || strings.Contains(d.Berth("status"), "cluster recover") {
		t.Errorf("the cluster has the spec %+v, or is still an alert", back.Spec)
	}
	d.BerthFails("cluster purge "+before.Status.Instance, "no orphan")

	t.Log("a deletion and a purge each take everything")
	d.Berth("cluster", "delete", "web", "--wait")
	web.Name = "back"
	loseFinalizer(d, web)
	awaitAlert()
	if listed := d.Berth("cluster", "orphans"); strings.Contains(listed, "web") {
		t.Errorf("a cluster that was deleted in good order is listed:\n%s", listed)
	}
	d.Berth("cluster", "purge", "back")
	hasOnly(d, 0)
}
