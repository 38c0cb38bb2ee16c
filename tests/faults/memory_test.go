//go:build linux

package faults

import (
	"fmt"
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

const blobs = `{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {name: blobs.example.org}, spec: {
	group: example.org, scope: Namespaced, names: {kind: Blob, plural: blobs},
	versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}]}}`

func TestTenantDeletesItsWayOutOfMemory(t *testing.T) {
	d, ctx := serve(t, "limits: {memory: 512Mi}"), t.Context()
	demo := d.Create("demo")
	demo.Apply(strings.ReplaceAll(blobs, "\t", " "))
	demo.Kubectl("wait", "--for=condition=Established", "crd/blobs.example.org")
	demo.Kubectl("create", "namespace", "heavy")
	demo.Kubectl("create", "configmap", "kept")

	t.Log("objects that are small in the store and large in the cache get the apiserver killed")
	// Each part is 8 bytes of JSON, and some 350 as a Go map.
	parts, client := strings.Repeat(`{"a":1},`, 50_000), demo.Client().RESTClient()
	for n := 0; d.Object("demo").Condition(api.ConditionReady).Reason != api.ReasonOutOfMemory; n++ {
		blob := fmt.Sprintf(`{"apiVersion": "example.org/v1", "kind": "Blob", "metadata": {"name": "b%d"}, "parts": [%s{}]}`, n, parts)
		err := client.Post().AbsPath("/apis/example.org/v1/namespaces/heavy/blobs").SetHeader("Content-Type", "application/json").Body([]byte(blob)).Do(ctx).Error()
		if n > 100 || apierrors.IsBadRequest(err) {
			t.Fatalf("after %d objects the cluster is %+v: %v", n, d.Object("demo").Status, err)
		}
	}
	if now := d.Object("demo"); now.Phase() == api.PhaseReady || now.Status.StoredBytes > 64<<20 {
		t.Errorf("the cluster is %s with %d bytes", now.Phase(), now.Status.StoredBytes)
	}
	rig.Contains(t, d.Berth("status"), "demo: it ran out of memory", "raise limits.memory from 512 MiB")
	demo.Fails(demo.KubectlCommand("create", "configmap", "more"), "512 MiB that limits.memory allows", "only deletions")

	t.Log("the tenant deletes them, and the cluster is whole again")
	rig.Contains(t, demo.Kubectl("get", "blobs", "-n", "heavy"), "b0", "b5")
	demo.Kubectl("delete", "blob", "-n", "heavy", "b0")
	demo.Kubectl("delete", "namespace", "heavy", "--wait=false")
	d.AwaitReason("demo", api.ReasonServing)
	demo.Kubectl("get", "configmap", "kept")
	demo.Kubectl("wait", "--for=delete", "--timeout=3m", "namespace/heavy")
	demo.Kubectl("create", "deployment", "web", "--image", "none")
	demo.Kubectl("wait", "--for=jsonpath={.status.replicas}=1", "--timeout=3m", "deployment/web")
}
