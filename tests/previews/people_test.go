//go:build linux

package previews

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"net/http/cookiejar"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/oauth2"
	"k8s.io/client-go/rest"

	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/tests/internal/rig"
)

const issuer = "https://127.0.0.1:9443"

// statusOf asks a cluster for something that any user may read.
func statusOf(c *rig.Cluster, cfg *rest.Config) int {
	client, err := rest.HTTPClientFor(cfg)
	rig.Check(c.T, err)
	answer, err := client.Get(cfg.Host + "/api")
	if err != nil {
		return 0
	}
	defer answer.Body.Close()
	return answer.StatusCode
}

func TestPeople(t *testing.T) {
	t.Parallel()
	d := rig.NewHost(t).Serve("")
	c := d.Create("team", "--label", "team=web")

	t.Log("a viewer cannot write, and the audit log names them")
	viewer, editor := d.Reach("team", "--user", "Ada Lovelace", "--role", "view"), d.Reach("team", "--user", "grace", "--role", "Edit")
	editor.AwaitKubectl("created", "create", "configmap", "notes")
	viewer.AwaitKubectl("notes", "get", "configmaps")
	viewer.AwaitKubectl("!Ada Lovelace", "delete", "configmap", "notes")
	viewer.AwaitKubectl("!forbidden", "get", "secrets")
	editor.AwaitKubectl("!forbidden", "create", "namespace", "mine")
	rig.Contains(t, d.Berth("cluster", "logs", "team", "audit"), `"username":"Ada Lovelace"`)
	rig.Contains(t, d.Berth("cluster", "credentials", "team"), "Ada Lovelace", "view", "grace", "edit")
	d.BerthFails("cluster kubeconfig team --user system:admin --role view", "belong to Kubernetes")

	checkCSR(c)
	checkSignIn(c)

	t.Log("a merged context renews itself, and goes with its cluster")
	d.Berth("cluster", "kubeconfig", "team", "--merge")
	kubectl := func(args ...string) rig.Result { return d.Run(d.Command(rig.Program("kubectl"), args...)) }
	rig.Contains(t, kubectl("get", "configmaps").Stdout, "notes")
	d.Output(d.Command("sh", "-c", "rm ~/.cache/berth/credentials/berth-team-*"))
	rig.Contains(t, kubectl("--context", "berth-team", "get", "configmaps").Stdout, "notes")
	d.Berth("cluster", "delete", "team")
	if left := kubectl("config", "view").Stdout; strings.Contains(left, "berth-team") {
		t.Errorf("the kubeconfig still has it:\n%s", left)
	}
}

func checkCSR(c *rig.Cluster) {
	c.T.Log("a certificate from a CSR is listed, and can be revoked")
	key := c.File("")
	request := c.Output(c.Command("openssl", "req", "-new", "-newkey", "ed25519", "-noenc", "-keyout", key, "-subj", "/CN=linus"))
	c.ApplyFlow(fmt.Sprintf(`{apiVersion: certificates.k8s.io/v1, kind: CertificateSigningRequest, metadata: {name: linus},
		spec: {request: %s, signerName: kubernetes.io/kube-apiserver-client, usages: [client auth]}}`, base64.StdEncoding.EncodeToString([]byte(request))))
	c.Kubectl("certificate", "approve", "linus")
	var serial string
	rig.Eventually(c.T, func() error {
		for line := range strings.Lines(c.Berth("cluster", "credentials", c.Name)) {
			if strings.Contains(line, "linus") {
				serial = strings.Fields(line)[0]
				return nil
			}
		}
		return errors.New("it is not listed")
	})
	cfg := c.Config()
	cfg.KeyData, cfg.KeyFile = nil, key
	cfg.CertData = []byte(c.Kubectl("get", "csr", "linus", "-o", "go-template={{base64decode .status.certificate}}"))
	before := statusOf(c, cfg)
	c.Berth("cluster", "revoke", c.Name, serial)
	if after := statusOf(c, cfg); before != http.StatusOK || after != http.StatusUnauthorized {
		c.T.Errorf("it gets %d, and %d once it is revoked", before, after)
	}
}

func checkSignIn(c *rig.Cluster) {
	t := c.T
	t.Log("people sign in with a provider, whose absence locks nobody else out")
	ca, err := pki.NewCA("provider")
	rig.Check(t, err)
	set := "cluster set team --oidc-client-id berth --oidc-ca " + c.File(string(ca.CertPEM())) + " --oidc-issuer "
	c.BerthFails(set+issuer, "cannot be reached")
	stop := serveProvider(c.Host, ca)
	c.BerthFails(set+issuer+"/", "issuer")
	c.Berth(strings.Fields(set + issuer + " --wait")...)
	rig.Contains(t, c.Berth("cluster", "kubeconfig", "team", "--oidc"), "oidc-login", issuer)
	c.Kubectl("create", "rolebinding", "developers", "--clusterrole=view", "--group=oidc:developers")
	as := func(token string) *rig.Cluster {
		return &rig.Cluster{Host: c.Host, Name: c.Name, Kubeconfig: c.File(fmt.Sprintf(
			`{"apiVersion": "v1", "kind": "Config", "current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}], "users": [{"name": "u", "user": {"token": %q}}],
			"clusters": [{"name": "c", "cluster": {"server": %q, "certificate-authority": %q}}]}`, token, c.Config().Host, c.File(string(c.Config().CAData))))}
	}
	user := as(signIn(c.Host, ca, "berth"))
	user.AwaitKubectl("notes", "get", "configmaps")
	user.AwaitKubectl(`!"oidc:margaret" cannot`, "delete", "configmap", "notes")
	as(signIn(c.Host, ca, "another")).AwaitKubectl("!logged in", "get", "configmaps")
	stop()
	c.Berth("cluster", "stop", "team", "--wait")
	c.Berth("cluster", "start", "team", "--wait")
	c.Kubectl("get", "configmaps")
}

func serveProvider(h *rig.Host, ca *pki.Pair) (stop func()) {
	cache := cmp.Or(os.Getenv("BERTH_CACHE_DIR"), "/var/cache/berth")
	script, err := os.Open("provider/serve.mjs")
	rig.Check(h.T, err)
	defer script.Close()
	server := h.Command(filepath.Join(cache, "interop-peer/node/bin/node"), "--input-type=module")
	server.Dir, server.Stdin = filepath.Join(cache, "oidc-provider"), script
	server.Env = append(server.Env, "ISSUER="+issuer, "PEM="+h.Certificate(ca, "127.0.0.1"))
	h.Start(server)
	stop = func() { _, _ = server.Process.Kill(), server.Wait() }
	h.T.Cleanup(stop)
	rig.Eventually(h.T, func() error {
		_, _, err := h.Get(strings.TrimPrefix(issuer, "https://"), string(ca.CertPEM()), issuer+"/jwks")
		return err
	})
	return stop
}

// signIn fills in the provider's forms as a browser would, and returns the ID token.
func signIn(h *rig.Host, ca *pki.Pair, clientID string) string {
	jar, _ := cookiejar.New(nil) // it has no options that could be wrong
	app := oauth2.Config{
		ClientID: clientID, RedirectURL: "http://localhost:8000/", Scopes: []string{"openid"},
		Endpoint: oauth2.Endpoint{AuthURL: issuer + "/auth", TokenURL: issuer + "/token", AuthStyle: oauth2.AuthStyleInParams},
	}
	browser := &http.Client{
		Jar: jar, Transport: &http.Transport{DialContext: h.Dial, TLSClientConfig: &tls.Config{RootCAs: ca.Pool()}},
		CheckRedirect: func(next *http.Request, _ []*http.Request) error {
			if next.URL.Hostname() == "localhost" {
				return http.ErrUseLastResponse
			}
			return nil
		},
	}
	verifier := oauth2.GenerateVerifier()
	page, err := browser.Get(app.AuthCodeURL("state", oauth2.S256ChallengeOption(verifier)))
	for _, prompt := range []string{"login", "consent"} {
		rig.Check(h.T, err)
		page.Body.Close()
		page, err = browser.PostForm(page.Request.URL.String(), url.Values{"prompt": {prompt}, "login": {"margaret"}, "password": {"any"}})
	}
	rig.Check(h.T, err)
	defer page.Body.Close()
	back, err := page.Location()
	rig.Check(h.T, err)
	tokens, err := app.Exchange(context.WithValue(h.T.Context(), oauth2.HTTPClient, browser), back.Query().Get("code"), oauth2.VerifierOption(verifier))
	rig.Check(h.T, err)
	return fmt.Sprint(tokens.Extra("id_token"))
}
