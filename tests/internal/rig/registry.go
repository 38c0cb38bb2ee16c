//go:build linux

package rig

import (
	"bytes"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"golang.org/x/crypto/bcrypt"

	"github.com/berth/berth/components/pki"
)

// A Registry is a running docker-registry.
type Registry struct {
	URL string

	t      testing.TB
	client http.Client
	login  *url.Userinfo
}

// ServeRegistry starts one, which logs to a file. With an authority it has TLS, and with a login it asks for that.
func (h *Host) ServeRegistry(address, logFile string, ca *pki.Pair, login *url.Userinfo) *Registry {
	t, transport := h.T, &http.Transport{DialContext: h.Dial}
	r := &Registry{URL: "http://" + address, t: t, client: http.Client{Transport: transport}, login: login}
	var withTLS, withLogin string
	if ca != nil {
		host, _, _ := net.SplitHostPort(address)
		r.URL, transport.TLSClientConfig = "https://"+address, &tls.Config{RootCAs: ca.Pool()}
		withTLS = fmt.Sprintf("tls: {certificate: %q, key: %[1]q}", h.Certificate(ca, host))
	}
	if password, set := login.Password(); set {
		hash, err := bcrypt.GenerateFromPassword([]byte(password), bcrypt.MinCost)
		Check(t, err)
		withLogin = fmt.Sprintf("auth: {htpasswd: {realm: tests, path: %q}}", h.File(login.Username()+":"+string(hash)+"\n"))
	}
	log, err := os.Create(logFile)
	Check(t, err)
	defer log.Close()
	server := h.Command(Tool(t, "docker-registry"), "serve",
		h.File(fmt.Sprintf("{version: 0.1, storage: {filesystem: {rootdirectory: %q}}, http: {addr: %q, %s}, %s}", t.TempDir(), address, withTLS, withLogin)))
	server.Stdout, server.Stderr = log, log
	h.Start(server)
	t.Cleanup(func() { _, _ = server.Process.Kill(), server.Wait() })
	Eventually(t, func() error {
		conn, err := h.Dial(t.Context(), "tcp", address)
		if err != nil {
			return err
		}
		return conn.Close()
	})
	return r
}

// Tool returns the path of a program that .ci/install provides.
func Tool(t testing.TB, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	Check(t, err)
	return path
}

// Certificate returns a file with a server's certificate and its key.
func (h *Host) Certificate(ca *pki.Pair, hosts ...string) string {
	leaf, err := ca.Issue(pki.Leaf{Hosts: hosts, NotAfter: pki.Forever()})
	Check(h.T, err)
	return h.File(string(leaf.PEM()))
}

// Push speaks the protocol itself, since the library's client would bring Docker's command line into Berth's module.
func (r *Registry) Push(repository, tag string, image v1.Image) {
	base := r.URL + "/v2/" + repository
	upload := func(digest v1.Hash, content io.Reader) {
		location := r.create(http.MethodPost, base+"/blobs/uploads/", "", nil)
		r.create(http.MethodPut, location+"&digest="+digest.String(), "application/octet-stream", content)
	}
	manifest, err := image.Manifest()
	Check(r.t, err)
	for _, described := range manifest.Layers {
		layer, err := image.LayerByDigest(described.Digest)
		Check(r.t, err)
		content, err := layer.Compressed()
		Check(r.t, err)
		upload(described.Digest, content) // the client closes it
	}
	text, err := image.RawConfigFile()
	Check(r.t, err)
	upload(manifest.Config.Digest, bytes.NewReader(text))
	text, err = image.RawManifest()
	Check(r.t, err)
	r.create(http.MethodPut, base+"/manifests/"+tag, string(manifest.MediaType), bytes.NewReader(text))
}

// create sends a request that must succeed, and returns the location of what it made.
func (r *Registry) create(method, url, contentType string, body io.Reader) string {
	request, err := http.NewRequestWithContext(r.t.Context(), method, url, body)
	Check(r.t, err)
	request.Header.Set("Content-Type", contentType)
	if password, set := r.login.Password(); set {
		request.SetBasicAuth(r.login.Username(), password)
	}
	response, err := r.client.Do(request)
	Check(r.t, err)
	defer response.Body.Close()
	if answer, _ := io.ReadAll(response.Body); response.StatusCode/100 != 2 {
		r.t.Fatalf("%s %s: %s: %s", method, url, response.Status, answer)
	}
	return response.Header.Get("Location")
}
