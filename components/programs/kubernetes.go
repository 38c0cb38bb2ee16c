package programs

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/berth/berth/internal/durable"
)

const (
	imageDir = "/usr/lib/berth"
	// sumsFile is in the format of sha256sum. It is written when a version is fetched or built.
	sumsFile = "SHA256SUMS"
	// oneProgram is Berth's own build of Kubernetes. The names of upstream's programs are links to it.
	oneProgram = "kubernetes"
)

func members() []string {
	return []string{"kube-apiserver", "kube-controller-manager", "kube-scheduler"}
}

// fetched adds kubectl, for whoever is about to use the cluster.
func fetched() []string { return append(members(), "kubectl") }

// Kubernetes is where versions of Kubernetes come from.
type Kubernetes struct {
	Cache Cache
	// Paths maps a version to the directory that the configuration names for it.
	Paths map[string]string
	// ReleaseURL is laid out like the official release site.
	ReleaseURL string
}

func (k Kubernetes) cached(version string) string {
	return filepath.Join(string(k.Cache), "kubernetes", version)
}

// Find returns the directory of a version's programs, without using the network.
func (k Kubernetes) Find(version string) (string, error) {
	if dir, configured := k.Paths[version]; configured {
		if err := checkPrograms(dir, members()...); err != nil {
			return "", fmt.Errorf("kubernetes.paths names %s for Kubernetes %s, but %w; put %s there, or remove the setting",
				dir, version, err, strings.Join(members(), ", "))
		}
		return dir, nil
	}
	for _, dir := range []string{filepath.Join(imageDir, "kubernetes", version), k.cached(version)} {
		if err := checkPrograms(dir, members()...); !errors.Is(err, fs.ErrNotExist) {
			return dir, err
		}
	}
	return "", fmt.Errorf("Kubernetes %s is %w: run `berth deps install --kubernetes %[1]s`", version, ErrMissing)
}

// Install is like Find, but fetches a version that is missing.
func (k Kubernetes) Install(ctx context.Context, version string, report Progress) (string, error) {
	find := func() (string, error) { return k.Find(version) }
	return findOrFetch(ctx, k.Cache, find, func(scratch string, _ error) error { return k.fetch(ctx, scratch, version, report) })
}

func (k Kubernetes) fetch(ctx context.Context, scratch, version string, report Progress) error {
	from := filepath.Join(scratch, "conda", "bin")
	errConda := conda(ctx, scratch, filepath.Dir(from), "Kubernetes "+version+" from conda-forge", report,
		"kubernetes-server=="+version, "kubernetes-client=="+version)
	if errConda != nil {
		from = scratch
		if err := downloadRelease(ctx, k.ReleaseURL, version, runtime.GOARCH, from, fetched(), report); err != nil {
			return fmt.Errorf("cannot get Kubernetes %s: check the version and the network, or name a directory with its programs in kubernetes.paths"+
				" (release site: %w; conda-forge: %w)", version, err, errConda)
		}
	}
	if err := publish(from, filepath.Join(scratch, "version"), k.cached(version), fetched()); err != nil {
		return fmt.Errorf("put Kubernetes %s into the cache: %w", version, err)
	}
	return nil
}

// publish gathers the programs with their checksums in staging, and renames that, so that a version is whole or absent.
func publish(from, staging, to string, names []string) error {
	if err := errors.Join(os.Mkdir(staging, 0o755), os.Chmod(staging, 0o755), os.MkdirAll(filepath.Dir(to), 0o755), os.RemoveAll(to)); err != nil {
		return err
	}
	var sums strings.Builder
	for _, name := range names {
		path := filepath.Join(staging, name)
		if err := errors.Join(os.Rename(filepath.Join(from, name), path), os.Chmod(path, 0o755), durable.Sync(path)); err != nil {
			return err
		}
		sum, err := SumOf(path)
		if err != nil {
			return err
		}
		fmt.Fprintf(&sums, "%s  %s\n", sum, name)
	}
	if err := os.WriteFile(filepath.Join(staging, sumsFile), []byte(sums.String()), 0o644); err != nil {
		return err
	}
	return os.Rename(staging, to)
}

// VerifySums checks the programs in dir against the checksums of their fetch. It returns false if dir has none.
func VerifySums(dir string) (checked bool, err error) {
	sums, err := storedSums(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	for name, want := range sums {
		if got, err := SumOf(filepath.Join(dir, name)); err != nil || got != want {
			return false, fmt.Errorf("%s has changed since it was fetched: remove %s and run `berth deps install`", name, dir)
		}
	}
	return true, nil
}

// storedSums returns the checksums that were taken when the programs in dir were fetched, by name.
func storedSums(dir string) (map[string]string, error) {
	text, err := os.ReadFile(filepath.Join(dir, sumsFile))
	sums := map[string]string{}
	for line := range strings.Lines(string(text)) {
		sum, name, _ := strings.Cut(strings.TrimSpace(line), "  ")
		sums[name] = sum
	}
	return sums, err
}

// SumOf returns the sha256 of a file, in hexadecimal.
func SumOf(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	hash := sha256.New()
	_, err = io.Copy(hash, file)
	return hex.EncodeToString(hash.Sum(nil)), err
}
