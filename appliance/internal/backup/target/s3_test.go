//go:build linux

package target

import (
	"bytes"
	"context"
	"crypto/md5"
	"crypto/rand"
	"encoding/base64"
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/iotest"

	"github.com/berth/berth/appliance/config"
)

// fakeStorage keeps the rules of Google Cloud Storage's XML API for one upload. The end-to-end tests use a real S3 server.
type fakeStorage struct {
	mu     sync.Mutex
	parts  map[string][]byte
	object []byte
	tokens map[string]bool
}

func (f *fakeStorage) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.tokens[r.Header.Get("X-Amz-Security-Token")] = true
	body, _ := io.ReadAll(r.Body)
	sum, query := md5.Sum(body), r.URL.Query()
	switch {
	case r.ContentLength < 0 || strings.HasPrefix(r.Header.Get("X-Amz-Content-Sha256"), "STREAMING"):
		http.Error(w, "a signed request cannot be chunked", http.StatusBadRequest)
	case r.Method == http.MethodGet:
		fmt.Fprint(w, "<ListBucketResult></ListBucketResult>")
	case r.Method == http.MethodPost && query.Has("uploads"):
		f.parts = map[string][]byte{}
		fmt.Fprint(w, "<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>")
	case r.Method == http.MethodPut && query.Has("partNumber") && r.Header.Get("Content-Md5") == base64.StdEncoding.EncodeToString(sum[:]):
		f.parts[fmt.Sprintf("%x", sum)] = body
		w.Header().Set("ETag", fmt.Sprintf(`"%x"`, sum))
	case r.Method == http.MethodPut && len(query) == 0 && r.Header.Get("Content-Md5") == base64.StdEncoding.EncodeToString(sum[:]):
		f.object = body
	case r.Method == http.MethodPost:
		var asked struct{ Part []struct{ ETag string } }
		_ = xml.Unmarshal(body, &asked) // the object is then empty
		for i, part := range asked.Part {
			if len(f.parts[part.ETag]) < 5<<20 && i < len(asked.Part)-1 {
				http.Error(w, "a part is too small", http.StatusBadRequest)
				return
			}
			f.object = append(f.object, f.parts[part.ETag]...)
		}
		f.parts = nil
		fmt.Fprint(w, "<CompleteMultipartUploadResult><Bucket>backups</Bucket></CompleteMultipartUploadResult>")
	case r.Method == http.MethodDelete && query.Has("uploadId"):
		f.parts = nil
		w.WriteHeader(http.StatusNoContent)
	default:
		http.Error(w, "not expected", http.StatusBadRequest)
	}
}

func TestUploadToGoogleCloudStorageWithTemporaryKeys(t *testing.T) {
	storage := &fakeStorage{tokens: map[string]bool{}}
	server := httptest.NewTLSServer(storage)
	defer server.Close()
	// The library goes by the endpoint's name. Every connection leads to the fake, whatever the name.
	transport := server.Client().Transport.(*http.Transport)
	transport.TLSClientConfig.ServerName = "example.com"
	transport.DialContext = func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, server.Listener.Addr().String())
	}
	keys := filepath.Join(t.TempDir(), "credentials")
	must(t, os.WriteFile(keys, []byte("\ufeff[default]\r\naws_access_key_id = id\r\naws_secret_access_key = secret\r\nAWS_SESSION_TOKEN = a+b/c==\r\n"), 0o600))
	opened, err := openBucket(config.S3{Endpoint: "https://storage.googleapis.com", Region: "auto", Bucket: "backups", CredentialsFile: keys}, transport)
	must(t, err)
	series := Series{Target: opened, Folder: "web", Name: "daily"}

	for _, size := range []int{100, partSize, 2*partSize + 100} {
		content := make([]byte, size)
		rand.Read(content)
		storage.object = nil
		_, err := series.Add(t.Context(), plain(bytes.NewReader(content)))
		if must(t, err); !bytes.Equal(storage.object, content) {
			t.Errorf("%d of %d bytes are stored", len(storage.object), size)
		}
	}
	if len(storage.tokens) != 1 || !storage.tokens["a+b/c=="] {
		t.Errorf("the requests have the session tokens %v", storage.tokens)
	}

	storage.object = nil
	_, err = series.Add(t.Context(), plain(io.MultiReader(bytes.NewReader(make([]byte, partSize+1)), iotest.ErrReader(io.ErrUnexpectedEOF))))
	if !errors.Is(err, io.ErrUnexpectedEOF) || storage.object != nil || storage.parts != nil {
		t.Errorf("a backup that fails gives %v, and leaves %d bytes and %d parts", err, len(storage.object), len(storage.parts))
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
