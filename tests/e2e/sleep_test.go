//go:build linux

package e2e

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/tests/internal/rig"
)

func withToken(cluster *rig.Cluster, token string) *kubernetes.Clientset {
	cfg := rest.AnonymousClientConfig(cluster.Config())
	cfg.BearerToken = strings.TrimSpace(token)
	return kubernetes.NewForConfigOrDie(cfg)
}

// checkEndpoint wants one Endpoints object and one EndpointSlice, which name the API proxy. It returns their resource versions.
func checkEndpoint(c *rig.Cluster) string {
	c.T.Helper()
	want := fmt.Sprint(kube.AdvertiseAddress, " ", c.Object(c.Name).Status.Front.Port)
	for kind, path := range map[string]string{
		"endpoints": "{..addresses[*].ip} {..ports[*].port}", "endpointslices": "{..addresses[*]} {..ports[*].port}",
	} {
		if got := c.Kubectl("get", kind, "-o", "jsonpath="+path); got != want {
			c.T.Errorf("the %s name %q, want %q", kind, got, want)
		}
	}
	return c.Kubectl("get", "endpoints/kubernetes", "endpointslices/kubernetes", "-o", "jsonpath={.items[*].metadata.resourceVersion}")
}

func TestSleepAndWake(t *testing.T) {
	d := serve(t, "")
	demo := d.Create("demo", "--sleep-after", "3s")
	token := demo.Kubectl("create", "token", "default")
	published := checkEndpoint(demo)
	object := d.AwaitReason("demo", api.ReasonSleeping)
	if object.Status.Phase != api.PhaseSleeping || d.Group().Child(object.Status.Instance).Populated() {
		t.Fatalf("the cluster is %s and has processes", object.Status.Phase)
	}

	t.Log("strangers and a restart of the daemon do not wake it")
	d.Stop()
	squatter := d.Listen(object.Status.Front.Address)
	d = d.Serve("")
	rig.Contains(t, d.Berth("status"), "no request can wake it")
	squatter.Close()
	rig.Eventually(t, func() error {
		if problem := d.Object("demo").Problem(); problem != "" {
			return errors.New(problem)
		}
		return nil
	})
	for _, forged := range []string{"", "nonsense", token[:len(token)-10] + "AAAAAAAAAA"} {
		if _, err := withToken(demo, forged).ServerVersion(); !apierrors.IsUnauthorized(err) {
			t.Errorf("the token %q gives %v, want 401", forged, err)
		}
	}
	if phase := d.Object("demo").Status.Phase; phase != api.PhaseSleeping {
		t.Fatalf("the cluster is %s", phase)
	}

	t.Log("plain kubectl does, and sees no error")
	if result := demo.Run(demo.KubectlCommand("get", "ns")); result.Code != 0 || result.Stderr != "" || !strings.Contains(result.Stdout, "kube-system") {
		t.Fatalf("kubectl gives %+v", result)
	}

	t.Log("an open watch keeps it awake, and so does pending work")
	checkStaysAwake := func() {
		t.Helper()
		before := rig.PIDs(d.AwaitReason("demo", api.ReasonServing))
		time.Sleep(7 * time.Second)
		if after := rig.PIDs(d.Object("demo")); fmt.Sprint(after) != fmt.Sprint(before) {
			t.Errorf("the members went from %v to %v", before, after)
		}
	}
	watch, err := demo.Client().CoreV1().Pods("").Watch(t.Context(), metav1.ListOptions{})
	rig.Check(t, err)
	checkStaysAwake()
	demo.Kubectl("run", "waiting", "--image", "example.org/app")
	watch.Stop()
	checkStaysAwake()
	d.BerthFails("cluster sleep demo", "pod default/waiting")
	if now := checkEndpoint(demo); now != published {
		t.Errorf("the apiserver's endpoint was written again: its resource versions went from %s to %s", published, now)
	}
	demo.Kubectl("delete", "pod", "waiting")

	t.Log("a ServiceAccount's token wakes it")
	d.AwaitReason("demo", api.ReasonSleeping)
	_, err = withToken(demo, token).ServerVersion()
	rig.Check(t, err)
}

func checkCronJobWakes(t *testing.T, d *rig.Daemon) {
	demo := d.Create("nightly")
	due := time.Now().UTC().Add(90 * time.Second).Truncate(time.Minute)
	demo.Kubectl("create", "cronjob", "nightly", "--image", "example.org/app", "--schedule", fmt.Sprintf("%d %d * * *", due.Minute(), due.Hour()))
	d.Berth("cluster", "sleep", demo.Name)
	if wakeAt := d.Object(demo.Name).Status.WakeAt; wakeAt == nil || wakeAt.After(due) {
		t.Fatalf("the cluster wakes at %v, and its CronJob is due at %v", wakeAt, due)
	}
	d.AwaitReason(demo.Name, api.ReasonServing)
	rig.Eventually(t, func() error {
		if demo.Kubectl("get", "jobs", "-o", "name") == "" {
			return fmt.Errorf("the CronJob has not run")
		}
		return nil
	})
}
