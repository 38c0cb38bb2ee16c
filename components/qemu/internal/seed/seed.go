// Package seed makes the files of a guest's NoCloud seed.
//
// The requester's user data is never parsed or rewritten. Berth's part is a boot hook in the vendor data,
// which shares no key with a cloud-config and so can neither override one nor be overridden.
package seed

import (
	"archive/tar"
	"bytes"
	"embed"
	"encoding/json"
	"fmt"
	"io/fs"
	"path"
	"strings"
	"time"
)

// Program names the empty file that Berth's binary is mounted over.
const Program = "berth"

//go:embed files
var embedded embed.FS

// File is a file for the guest, owned by root.
type File struct {
	// Path is absolute.
	Path    string
	Mode    fs.FileMode
	Content []byte
}

// Seed is what one guest is told.
type Seed struct {
	InstanceID, Hostname string
	UserData, CA         []byte
	Files                []File
	// Endpoint is the host and port where the guest reports, with Secret as its bearer token.
	Endpoint, Secret string
	// ProgramSum is the hexadecimal sha256 of Berth's binary, which would take an emulated guest long to compute.
	ProgramSum string
}

// Render returns the seed's files by name.
func (s Seed) Render() (map[string][]byte, error) {
	// JSON is YAML in which a value can be nothing but a value.
	metaData, err := json.Marshal(map[string]string{"instance-id": s.InstanceID, "local-hostname": label(s.Hostname)})
	if err != nil {
		return nil, err
	}
	archive, err := pack(append(s.own(), s.Files...))
	if err != nil {
		return nil, err
	}
	return map[string][]byte{
		"meta-data": metaData, "user-data": s.UserData, "vendor-data": script("vendor-data"), "files.tar": archive, Program: nil,
	}, nil
}

func (s Seed) own() []File {
	files := []File{
		// The secret is in a file so that it stands in no command line.
		{"/etc/berth/authorization", 0o600, []byte("Authorization: Bearer " + s.Secret + "\n")},
		{"/etc/berth/berth.sha256", 0o644, []byte(s.ProgramSum + "\n")},
		{"/etc/berth/clock.sh", 0o644, script("clock.sh")},
		{"/etc/berth/endpoint", 0o644, []byte(s.Endpoint + "\n")},
		{"/etc/berth/report.sh", 0o644, script("report.sh")},
		{"/etc/systemd/system/berth-clock.service", 0o644, script("berth-clock.service")},
		{"/etc/systemd/system/berth-power-button.service", 0o644, script("berth-power-button.service")},
		{"/etc/systemd/system/berth-report.service", 0o644, script("berth-report.service")},
		{"/etc/systemd/system/guest-login.service", 0o644, script("guest-login.service")},
		{"/usr/local/bin/guest-login.sh", 0o755, script("guest-login.sh")},
		{"/usr/local/bin/berth", 0o755, nil},
	}
	if len(s.CA) > 0 {
		files = append(files, File{"/usr/local/share/ca-certificates/berth.crt", 0o644, fmt.Appendf(nil, "%s\n", bytes.TrimSpace(s.CA))})
	}
	return files
}

func script(name string) []byte {
	content, _ := embedded.ReadFile("files/" + name) // the names are constants
	return content
}

func pack(files []File) ([]byte, error) {
	var archive bytes.Buffer
	writer := tar.NewWriter(&archive)
	for _, file := range files {
		if !path.IsAbs(file.Path) || path.Clean(file.Path) != file.Path || file.Path == "/" {
			return nil, fmt.Errorf("%q is not the clean, absolute path of a file", file.Path)
		}
		// The time is in the past of any guest's clock, or tar would warn.
		header := &tar.Header{Name: file.Path[1:], Mode: int64(file.Mode.Perm()), Size: int64(len(file.Content)), ModTime: time.Now().Add(-time.Hour)}
		err := writer.WriteHeader(header)
		if err == nil {
			_, err = writer.Write(file.Content)
		}
		if err != nil {
			return nil, fmt.Errorf("pack %q: %w", file.Path, err)
		}
	}
	err := writer.Close()
	return archive.Bytes(), err
}

// label cuts any text down to a host name.
func label(text string) string {
	words := strings.FieldsFunc(strings.ToLower(text), func(r rune) bool { return (r < 'a' || r > 'z') && (r < '0' || r > '9') })
	name := strings.Join(words, "-")
	if name == "" {
		return "guest"
	}
	return strings.TrimRight(name[:min(len(name), 63)], "-")
}
