import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Properties;
import org.apache.flink.configuration.ConfigurationUtils;
import org.apache.flink.table.api.TableEnvironment;
import org.apache.flink.table.api.TableResult;

/** Runs job.sql on Flink with the settings of flink.properties. Prints the seconds from the last statement's submission to its end. */
public class TimeJob {
    public static void main(String[] arguments) throws Exception {
        Properties settings = new Properties();
        settings.load(Files.newBufferedReader(Path.of("flink.properties")));
        TableEnvironment flink = TableEnvironment.create(ConfigurationUtils.createConfiguration(settings));
        TableResult last = null;
        for (String statement : Files.readString(Path.of("job.sql")).split(";\n")) {
            last = flink.executeSql(statement);
        }
        long start = System.nanoTime();
        last.await();
        System.out.println((System.nanoTime() - start) / 1e9);
        System.exit(0);
    }
}
