//go:build linux

package e2e

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	authentication "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/transport"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

func openWatch(t *testing.T, client *kubernetes.Clientset) watch.Interface {
	t.Helper()
	opened, err := client.CoreV1().Pods("default").Watch(t.Context(), metav1.ListOptions{})
	rig.Check(t, err)
	t.Cleanup(opened.Stop)
	return opened
}

func awaitEnd(t *testing.T, opened watch.Interface) {
	t.Helper()
	for timeout := time.After(rig.Patience); ; {
		select {
		case _, open := <-opened.ResultChan():
			if !open {
				return
			}
		case <-timeout:
			t.Fatal("the watch is still open")
		}
	}
}

func credentials(d *rig.Daemon, name string) []api.Credential {
	var list api.CredentialList
	rig.Check(d.T, json.Unmarshal([]byte(d.Berth("cluster", "credentials", name, "-o", "json")), &list))
	return list.Items
}

func TestCredentials(t *testing.T) {
	const owner = "did:web:alice.example"
	d := serve(t, "")
	kept := d.Create("demo", "--owner", owner)
	lost := d.Reach("demo", "--ttl", "0")
	issued := credentials(d, "demo")
	if len(issued) != 2 || issued[0].Subject != owner || issued[0].NotAfter == nil || issued[1].NotAfter != nil {
		t.Fatalf("the credentials are %+v", issued)
	}

	t.Log("identity headers from a client are dropped")
	account := strings.TrimSpace(kept.Kubectl("get", "serviceaccounts", "-n", "users", "--field-selector", "metadata.name!=default", "-o", "jsonpath={.items[0].metadata.name}"))
	token := strings.TrimSpace(kept.Kubectl("create", "token", "-n", "users", account))
	byToken := rest.AnonymousClientConfig(kept.Config())
	byToken.BearerToken = token
	for want, cfg := range map[string]*rest.Config{owner: kept.Config(), "system:serviceaccount:users:" + account: byToken} {
		cfg.Wrap(func(next http.RoundTripper) http.RoundTripper {
			return transport.NewAuthProxyRoundTripper("forged", "", []string{"system:masters"}, map[string][]string{"forged": {"yes"}}, next)
		})
		cfg.Impersonate = rest.ImpersonationConfig{}
		review, err := kubernetes.NewForConfigOrDie(cfg).AuthenticationV1().SelfSubjectReviews().Create(t.Context(), new(authentication.SelfSubjectReview), metav1.CreateOptions{})
		rig.Check(t, err)
		if who := review.Status.UserInfo; who.Username != want || strings.Contains(fmt.Sprint(who), "forged") || strings.Contains(fmt.Sprint(who), "masters") {
			t.Errorf("the apiserver sees %+v, want %s", who, want)
		}
	}
	rig.Contains(t, kept.Kubectl("auth", "whoami", "--as", "someone"), "someone")

	t.Log("a revocation ends that kubeconfig's watch, and outlasts the daemon")
	opened := openWatch(t, lost.Client())
	d.Berth("cluster", "revoke", "demo", strings.ToUpper(issued[1].Serial))
	awaitEnd(t, opened)
	d.BerthFails("cluster revoke demo abc", "no credential", "berth cluster credentials demo")
	d.Kill()
	d = d.Serve("")
	lost.Fails(lost.KubectlCommand("get", "--raw", "/version"), "revoked")
	kept.Kubectl("get", "namespaces")
	if now := credentials(d, "demo"); now[0].Revoked || !now[1].Revoked {
		t.Errorf("the credentials are %+v", now)
	}

	t.Log("a serial that is nobody's ends no watch")
	opened = openWatch(t, withToken(kept, token))
	d.BerthFails("cluster revoke demo 0", "no credential")
	kept.Kubectl("run", "seen", "--image", "example.org/app")
	if _, open := <-opened.ResultChan(); !open {
		t.Error("a ServiceAccount's watch has ended")
	}

	t.Log("revoking the owner shuts the whole front, and removes their ServiceAccount")
	d.Berth("cluster", "revoke-owner", owner)
	awaitEnd(t, opened)
	kept.Fails(kept.KubectlCommand("get", "--raw", "/version"), "owner was revoked")
	d.BerthFails("cluster kubeconfig demo", "revoked")
	rig.Eventually(t, func() error {
		if pending := d.Object("demo").Condition(api.ConditionRevocationPending); pending.Status != metav1.ConditionFalse {
			return fmt.Errorf("the revocation is at %+v", pending)
		}
		return nil
	})
	if d.Count("cluster_"+d.Object("demo").Status.Instance, `SELECT deleted FROM kine WHERE name LIKE '%' || $1 ORDER BY id DESC LIMIT 1`, account) != 1 {
		t.Error("the owner's ServiceAccount is still in the store")
	}
}

func frontCertificate(t *testing.T, cluster *rig.Cluster, address, name string) (*x509.Certificate, error) {
	t.Helper()
	raw, err := cluster.Dial(t.Context(), "tcp", address)
	rig.Check(t, err)
	defer raw.Close()
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(cluster.Config().CAData)
	conn := tls.Client(raw, &tls.Config{RootCAs: roots, ServerName: name})
	if err := conn.Handshake(); err != nil {
		return nil, err
	}
	return conn.ConnectionState().PeerCertificates[0], nil
}

func TestCertificatesFollowNamesAndRenew(t *testing.T) {
	const short = "certificates: {lifetime: 1m}\n"
	d := serve(t, short)
	demo := d.Create("demo")
	object := d.Object("demo")
	address := strings.TrimPrefix(object.Status.URL, "https://")
	first, err := frontCertificate(t, demo, address, "localhost")
	rig.Check(t, err)
	if _, err := frontCertificate(t, demo, address, "berth.example"); !errors.As(err, new(x509.HostnameError)) {
		t.Errorf("a name that nobody gave the certificate gives %v", err)
	}

	rig.Contains(t, d.Berth("config", "apply", d.File(short+"publicNames: [berth.example]\nlisten: ':7443'")), "applied:", "publicNames", "needs a restart:", "listen")
	rig.Contains(t, d.Berth("cluster", "kubeconfig", "demo"), fmt.Sprint("server: https://berth.example:", object.Status.Front.Port))
	d.Cable("lan", "192.168.7.2/24", rig.NewHost(t), "192.168.7.1/24")
	for _, name := range []string{"berth.example", "192.168.7.2"} {
		rig.Eventually(t, func() error {
			_, err := frontCertificate(t, demo, address, name)
			return err
		})
	}

	t.Log("past the first certificates' end, the front and the controllers still work")
	time.Sleep(time.Until(first.NotAfter.Add(5 * time.Second)))
	demo.Kubectl("create", "deployment", "web", "--image", "example.org/web")
	rig.Eventually(t, func() error {
		if reason := demo.Kubectl("get", "pods", "-o", "jsonpath={.items[*].status.conditions[0].reason}"); reason != "Unschedulable" {
			return fmt.Errorf("the pod is %q", reason)
		}
		return nil
	})

	t.Log("a start does not depend on the leaves that a stopped cluster has on disk")
	d.Berth("cluster", "stop", "demo", "--wait")
	leaves, _ := filepath.Glob(filepath.Join(d.State, "clusters", object.Status.Instance, "slot-a", "*.pem"))
	for _, leaf := range leaves {
		rig.Check(t, os.WriteFile(leaf, []byte("long expired"), 0o640))
	}
	d.Berth("cluster", "start", "demo", "--wait")
	if demo.Kubectl("get", "namespaces"); len(leaves) == 0 {
		t.Error("the cluster has no leaves on disk")
	}
}
