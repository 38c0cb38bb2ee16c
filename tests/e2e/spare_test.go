package e2e

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"

	"k8s.io/client-go/kubernetes"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

// theSpare waits for the daemon's one spare, and returns its instance and its processes.
func theSpare(d *rig.Daemon) (instance string, running []int) {
	d.T.Helper()
	d.AwaitSpares(1)
	conn := d.Database("berth_" + d.Status.Appliance)
	defer conn.Close(d.T.Context())
	rig.Check(d.T, conn.QueryRow(d.T.Context(), `SELECT (SELECT instance FROM spares)`).Scan(&instance))
	running, err := d.Group().Child(instance).Processes()
	rig.Check(d.T, err)
	return instance, slices.Sorted(slices.Values(running))
}

func awaitDatabases(d *rig.Daemon, want int) {
	d.T.Helper()
	rig.Eventually(d.T, func() error {
		if got := d.Count("postgres", `SELECT count(*) FROM pg_database WHERE datname LIKE 'cluster%'`); got != want {
			return fmt.Errorf("there are %d clusters' databases, want %d", got, want)
		}
		return nil
	})
}

func TestSpares(t *testing.T) {
	t.Parallel()
	host := rig.NewHost(t)
	host.Spares = true
	d := host.Serve("")
	instance, running := theSpare(d)
	if listed := d.Berth("cluster", "list", "-o", "json"); strings.Contains(listed, instance) || len(d.Status.Clusters) > 0 {
		t.Errorf("the spare is listed: %s", listed)
	}

	t.Log("a spare outlives a crash, and goes to one of two clusters that come at once")
	d.Kill()
	d = host.Serve("")
	d.AwaitSpares(1)
	const owner = "did:web:alice.example"
	d.Berth("cluster", "create", "first", "--owner", owner)
	d.Berth("cluster", "create", "second")
	first, second := d.AwaitReason("first", api.ReasonServing), d.AwaitReason("second", api.ReasonServing)
	if first.Status.Instance != instance || !slices.Equal(processesOf(first), running) || second.Status.Instance == instance {
		t.Fatalf("the spare was %s with %v, and the clusters are %+v and %+v", instance, running, first.Status, second.Status)
	}
	claimed := d.Reach("first")
	rig.Contains(t, claimed.Kubectl("auth", "whoami"), owner)
	accounts := strings.Fields(claimed.Kubectl("get", "serviceaccounts", "-n", "users", "-o", "jsonpath={.items[*].metadata.name}"))
	if len(accounts) != 2 {
		t.Fatalf("namespace users has the accounts %q, want the default and the owner's", accounts)
	}
	rig.Contains(t, claimed.Kubectl("get", "clusterrolebinding", "berth:cluster-owners", "-o", "yaml"), accounts[1])
	if claimed.Config().CAData == nil || slices.Equal(claimed.Config().CAData, d.Reach("second").Config().CAData) {
		t.Error("two clusters have one authority")
	}
	claimed.Fails(claimed.KubectlCommand("get", "--raw", "/debug/pprof/"), "does not serve /debug")

	t.Log("a claimed spare is never one again, and its cluster restarts the members that it inherited")
	d.Berth("cluster", "delete", "second", "--wait")
	d.Kill()
	d = host.Serve("")
	if next, _ := theSpare(d); next == instance {
		t.Fatal("the claimed spare is a spare again")
	}
	rig.Check(t, syscall.Kill(rig.PIDs(d.AwaitReason("first", api.ReasonServing))[2], syscall.SIGKILL))
	awaitSlot(d, claimed, "a", first.Status.Version)

	t.Log("when memory is short the spare goes, and a wake or a creation waits")
	d.Berth("cluster", "sleep", "first")
	d.Berth("config", "apply", d.File("limits: {keepFree: 1000Gi}"))
	awaitDatabases(d, 1)
	d.Berth("cluster", "create", "late")
	answer := kubernetes.NewForConfigOrDie(claimed.Config()).RESTClient().Get().AbsPath("/version").MaxRetries(0).Do(t.Context())
	var code int
	if answer.StatusCode(&code); code != http.StatusTooManyRequests || !strings.Contains(fmt.Sprint(answer.Error()), "memory") {
		t.Errorf("the request that waits gets %d: %v", code, answer.Error())
	}
	for _, name := range []string{"first", "late"} {
		if waiting := d.Object(name); len(waiting.Status.Members) > 0 || !strings.Contains(waiting.Condition(api.ConditionReady).Message, "memory") {
			t.Errorf("cluster %s is %+v", name, waiting.Status)
		}
	}
	d.Berth("config", "apply", d.File("spares: 0"))
	claimed.Kubectl("get", "namespaces")
	d.AwaitReason("late", api.ReasonServing)
	awaitDatabases(d, 2)
}
