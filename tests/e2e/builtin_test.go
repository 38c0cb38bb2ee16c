//go:build linux

package e2e

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	authentication "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/transport"

	"github.com/berth/berth/netns"
	"github.com/berth/berth/tests/internal/rig"
)

// checkBuiltIn tries what the built-in program does in another way than upstream's apiserver.
func checkBuiltIn(t *testing.T, d *rig.Daemon) {
	cluster := d.Create("built-in")
	checkPreparedStore(t, cluster)
	checkOpenAPI(t, cluster)
	pid := rig.PIDs(d.Object(cluster.Name))[0]
	checkFrontSocket(t, cluster, pid)
	checkFollowsLoad(t, cluster, pid)
}

func checkPreparedStore(t *testing.T, cluster *rig.Cluster) {
	t.Log("upstream's steps, which run at the second start, find nothing to add to the prepared store or to change in it")
	const defaults = "clusterroles,clusterrolebindings,roles,rolebindings,priorityclasses"
	list := func() (lines []string) {
		all := cluster.Kubectl("get", defaults, "-A", "-o", `jsonpath={range .items[*]}{.metadata.name} {.kind} {.metadata.uid} {.metadata.resourceVersion}{"\n"}{end}`)
		for line := range strings.Lines(all) {
			// The controller-manager fills these in.
			if name, _, _ := strings.Cut(line, " "); name != "admin" && name != "edit" && name != "view" {
				lines = append(lines, line)
			}
		}
		return lines
	}
	if checks := cluster.Kubectl("get", "--raw", "/readyz?verbose"); strings.Contains(checks, "bootstrap-roles") {
		t.Errorf("upstream's steps have run at the first start:\n%s", checks)
	}
	prepared := strings.Join(list(), "")
	rig.Contains(t, prepared, "system:kube-scheduler ClusterRoleBinding", "extension-apiserver-authentication-reader Role", "system-node-critical PriorityClass")
	cluster.Berth("cluster", "sleep", cluster.Name)
	rig.Eventually(t, func() error { return cluster.Client().RESTClient().Get().AbsPath("/readyz").Do(t.Context()).Error() })
	rig.Contains(t, cluster.Kubectl("get", "--raw", "/readyz?verbose"), "[+]poststarthook/rbac/bootstrap-roles ok")
	if after := strings.Join(list(), ""); after != prepared {
		t.Errorf("the defaults were\n%s\nand after a start are\n%s", prepared, after)
	}
}

func checkOpenAPI(t *testing.T, cluster *rig.Cluster) {
	t.Log("each OpenAPI document is there when it is asked for")
	rig.Contains(t, cluster.Kubectl("explain", "deployment.spec.replicas"), "Number of desired pods")
	rig.Contains(t, cluster.Kubectl("explain", "pod.spec.nodeName", "--output", "plaintext-openapiv2"), "NodeName indicates")
	documents, err := cluster.Client().OpenAPIV3().Paths()
	rig.Check(t, err)
	for version := range strings.FieldsSeq(cluster.Kubectl("api-versions")) {
		if documents[path.Join("apis", version)] == nil && documents[path.Join("api", version)] == nil {
			t.Errorf("%s has no document", version)
		}
	}
	client, err := rest.HTTPClientFor(cluster.Config())
	rig.Check(t, err)
	response, err := client.Get(cluster.Config().Host + "/openapi/v3/apis/batch/v1?hash=OUTDATED")
	rig.Check(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	rig.Check(t, err)
	rig.Contains(t, string(body), "io.k8s.api.batch.v1.CronJob")
	rig.Contains(t, response.Header.Get("Cache-Control"), "immutable")
	if got, want := response.Request.URL.RequestURI(), documents["apis/batch/v1"].ServerRelativeURL(); got != want {
		t.Errorf("an outdated hash leads to %s, want %s", got, want)
	}
}

func checkFrontSocket(t *testing.T, cluster *rig.Cluster, pid int) {
	// It is a small write, which the API proxy sends through the socket if it knows the user.
	whoAmI := func(cfg *rest.Config) (string, error) {
		review, err := kubernetes.NewForConfigOrDie(cfg).AuthenticationV1().SelfSubjectReviews().
			Create(t.Context(), new(authentication.SelfSubjectReview), metav1.CreateOptions{})
		return review.Status.UserInfo.Username, err
	}
	naming := func(next http.RoundTripper) http.RoundTripper {
		return transport.NewAuthProxyRoundTripper("named", "", nil, nil, next)
	}
	token := strings.TrimSpace(cluster.Kubectl("create", "token", "default"))

	t.Log("a token stays its account's, whatever headers come with it")
	withToken := cluster.Config()
	withToken.CertData, withToken.KeyData, withToken.BearerToken, withToken.WrapTransport = nil, nil, token, naming
	if user, err := whoAmI(withToken); user != "system:serviceaccount:default:default" {
		t.Errorf("the token is %q (%v)", user, err)
	}

	t.Log("the socket believes root's headers, and neither a token nor another user")
	inside, err := netns.OfProcess(pid)
	rig.Check(t, err)
	defer inside.Close()
	through := func(user uintptr, token string, wrap transport.WrapperFunc) *rest.Config {
		dial := func(context.Context, string, string) (conn net.Conn, err error) {
			err = inside.Do(func() error {
				// The raw call changes only this thread, which ends with the function.
				if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, user, user, user); errno != 0 {
					return errno
				}
				conn, err = net.Dial("unix", "@berth-front-6443")
				return err
			})
			return conn, err
		}
		return &rest.Config{Host: "http://front", Dial: dial, BearerToken: token, WrapTransport: wrap}
	}
	if user, err := whoAmI(through(0, "", naming)); user != "named" {
		t.Errorf("root's headers make it %q (%v)", user, err)
	}
	for name, cfg := range map[string]*rest.Config{
		"a token": through(0, token, nil), "a token with headers": through(0, token, naming), "no headers": through(0, "", nil),
		"another user": through(65534, "", naming),
	} {
		if user, err := whoAmI(cfg); err == nil {
			t.Errorf("%s passes as %q", name, user)
		}
	}
}

func checkFollowsLoad(t *testing.T, cluster *rig.Cluster, pid int) {
	client := cluster.Client()
	// Asking for the metrics is load too, so the slack is read from outside.
	slackIs := func(want string) error {
		got, err := os.ReadFile(fmt.Sprintf("/proc/%d/timerslack_ns", pid))
		if err == nil && strings.TrimSpace(string(got)) != want {
			err = fmt.Errorf("the timers' slack is %s ns", got)
		}
		return err
	}
	growthIs := func(want string) error {
		metrics, err := client.RESTClient().Get().AbsPath("/metrics").DoRaw(t.Context())
		if err == nil && !strings.Contains(string(metrics), "\ngo_gc_gogc_percent "+want+"\n") {
			err = fmt.Errorf("GOGC is not %s", want)
		}
		return err
	}
	t.Log("a cluster that nobody uses dozes with a tight heap, and a client ends both")
	rig.Eventually(t, func() error { return slackIs("200000000") })
	rig.Check(t, growthIs("20"))
	rig.Check(t, slackIs("500000"))
	rig.Eventually(t, func() error {
		for range 20 {
			if err := growthIs("300"); err == nil {
				return nil
			}
		}
		return growthIs("300")
	})
}
