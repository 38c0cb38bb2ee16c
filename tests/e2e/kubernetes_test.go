//go:build linux

package e2e

import (
	"bufio"
	"debug/elf"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

func TestBinaryIsStatic(t *testing.T) {
	binary, err := elf.Open(rig.Binary())
	rig.Check(t, err)
	defer binary.Close()
	for _, segment := range binary.Progs {
		if segment.Type == elf.PT_INTERP || segment.Type == elf.PT_DYNAMIC {
			t.Errorf("the binary has a %v segment", segment.Type)
		}
	}
}

const widgets = `apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.example.org}
spec:
  group: example.org
  scope: Namespaced
  names: {plural: widgets, kind: Widget}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, properties: {size: {type: integer}}}
`

func widget(size int) string {
	return fmt.Sprintf("apiVersion: example.org/v1\nkind: Widget\nmetadata: {name: one}\nsize: %d\n", size)
}

// These need nothing of their daemon but a cluster, so they share one. The first wants its cluster to be the only one.
func TestClustersOfOneDaemon(t *testing.T) {
	d := serve(t, "")
	t.Run("a cluster is real Kubernetes", func(t *testing.T) { checkRealKubernetes(t, d.For(t)) })
	t.Run("a CronJob wakes its cluster", func(t *testing.T) {
		t.Parallel()
		checkCronJobWakes(t, d.For(t))
	})
	t.Run("the built-in program is a whole apiserver", func(t *testing.T) {
		t.Parallel()
		checkBuiltIn(t, d.For(t))
	})
	t.Run("a tenant cannot lock themselves out", func(t *testing.T) {
		t.Parallel()
		checkNoLockout(t, d.For(t))
	})
}

func checkRealKubernetes(t *testing.T, d *rig.Daemon) {
	demo := d.Create("demo")

	t.Log("a first pod needs no wait, and a Deployment gets its ReplicaSet and pods, which the scheduler looks at")
	demo.Kubectl("run", "first", "--image", "example.org/app")
	demo.Kubectl("create", "deployment", "web", "--image", "example.org/web", "--replicas", "2")
	rig.Eventually(t, func() error {
		found := demo.Kubectl("get", "pods", "-l", "app=web", "-o", "jsonpath={.items[*].metadata.ownerReferences[0].kind} {.items[*].status.conditions[0].reason}")
		if found != "ReplicaSet ReplicaSet Unschedulable Unschedulable" {
			return fmt.Errorf("the pods are %q", found)
		}
		return nil
	})

	t.Log("a CRD is served, server-side apply tracks owners, and a watch sees each change")
	demo.Apply(widgets)
	demo.Kubectl("wait", "--for", "condition=Established", "--timeout", "2m", "crd/widgets.example.org")
	demo.Apply(widget(0))
	watch := demo.KubectlCommand("get", "widgets", "--watch", "-o", `jsonpath={.size}{"\n"}`)
	output, err := watch.StdoutPipe()
	rig.Check(t, err)
	demo.Start(watch)
	defer func() { _, _ = watch.Process.Kill(), watch.Wait() }()
	lines := bufio.NewScanner(output)
	for size := range 4 {
		if lines.Scan(); lines.Text() != fmt.Sprint(size) {
			t.Fatalf("the watch saw %q, want %d", lines.Text(), size)
		}
		demo.Apply(widget(size + 1))
	}
	demo.Fails(demo.KubectlCommand("apply", "--server-side", "--field-manager", "other", "-f", d.File(widget(99))), "conflict")

	t.Log("namespace users is hardened")
	demo.Fails(demo.KubectlCommand("run", "root", "-n", "users", "--image", "example.org/app", "--privileged"), "PodSecurity")
	rig.Eventually(t, func() error {
		if result := demo.Run(demo.KubectlCommand("create", "secret", "generic", "mine", "-n", "users", "--dry-run=server")); !strings.Contains(result.Stderr, "only Berth") {
			return fmt.Errorf("a Secret in users gives %+v", result)
		}
		return nil
	})

	t.Log("Secrets are encrypted at rest, and the audit log names the user but not the value")
	object := d.Object("demo")
	demo.Kubectl("create", "secret", "generic", "hidden", "--from-literal", "key=secret-marker")
	demo.Kubectl("create", "configmap", "shown", "--from-literal", "key=plain-marker")
	for marker, want := range map[string]int{"secret-marker": 0, "plain-marker": 1} {
		if got := d.Count("cluster_"+object.Status.Instance, `SELECT count(*) FROM kine WHERE position($1::bytea IN value) > 0`, []byte(marker)); got != want {
			t.Errorf("%d rows hold %s, want %d", got, marker, want)
		}
	}
	audit := d.Berth("cluster", "logs", "demo", "audit")
	rig.Contains(t, audit, `"name":"hidden"`, `"username":"berth:operator"`)
	if strings.Contains(audit, "secret-marker") || strings.Contains(audit, "c2VjcmV0LW1hcmtlcg") {
		t.Error("the audit log holds a Secret's value")
	}
	if lines := strings.Count(d.Berth("cluster", "logs", "demo", "scheduler", "--tail", "2"), "\n"); lines != 2 {
		t.Errorf("--tail 2 gives %d lines", lines)
	}

	t.Log("members have no privilege, and PostgreSQL is durable")
	for _, pid := range rig.PIDs(object) {
		status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
		rig.Check(t, err)
		rig.Contains(t, string(status), "CapEff:\t0000000000000000", "CapBnd:\t0000000000000000", "NoNewPrivs:\t1")
		if strings.Contains(string(status), "Uid:\t0\t") {
			t.Errorf("process %d is root's", pid)
		}
	}
	if d.Count("postgres", `SELECT count(*) FROM pg_settings WHERE name IN ('fsync', 'synchronous_commit') AND setting = 'on'`) != 2 {
		t.Error("fsync or synchronous_commit is off")
	}

	var list api.ClusterList
	rig.Check(t, json.Unmarshal([]byte(d.Berth("cluster", "list", "-o", "json")), &list))
	if len(list.Items) != 1 || list.Items[0].Kind != "Cluster" || list.Items[0].Status.Phase != api.PhaseReady {
		t.Errorf("the list is %+v", list)
	}
}

const refuseEverything = `apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: everything}
webhooks:
  - name: everything.example.org
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    clientConfig: {url: "https://127.0.0.1:1/"}
    rules: [{apiGroups: ["*"], apiVersions: ["*"], operations: ["*"], resources: ["*"]}]
`

func checkNoLockout(t *testing.T, d *rig.Daemon) {
	demo := d.Create("locked")
	demo.Kubectl("label", "namespace", "users", "pod-security.kubernetes.io/enforce-")
	demo.Kubectl("delete", "clusterrole", "view")
	demo.Apply(refuseEverything)
	d.Berth("cluster", "stop", demo.Name, "--wait")
	d.Berth("cluster", "start", demo.Name, "--wait")
	rig.Eventually(t, func() error {
		if problem := d.Object(demo.Name).Problem(); !strings.Contains(problem, "everything.example.org") {
			return fmt.Errorf("the problem is %q", problem)
		}
		return nil
	})
	demo.Kubectl("get", "clusterrole", "view")
	demo.Fails(demo.KubectlCommand("create", "configmap", "refused"), "everything.example.org")
	demo.Kubectl("delete", "validatingwebhookconfiguration", "everything")
	rig.Eventually(t, func() error {
		if problem := d.Object(demo.Name).Problem(); problem != "" {
			return fmt.Errorf("the problem is %q", problem)
		}
		return nil
	})
	rig.Contains(t, demo.Kubectl("get", "namespace", "users", "--show-labels"), "enforce=baseline")
}
